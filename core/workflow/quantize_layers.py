"""Quantizes a model's layers one by one, and keeps its code."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from core._options import require, strict_keywords
from core.errors import ConfigError, some_of, warn
from core.graph.inputs import unwrap
from core.graph.isolation import copy_of, isolated
from core.graph.revisions import follow_checkpoint, note_revision
from core.nn import QuantEmbedding, QuantLayer
from core.nn.composite import CompositeLayer, own_copy
from core.nn.conversion import (
    LATER_LAYERS,
    MATRIX_LAYERS,
    composite_twin,
    embedding_twin,
    is_transposed_linear,
    taking_over,
    tie_of,
    transposed_twin,
    weighted_twin,
)
from core.nn.layer import Quant, slots_of
from core.nn.weighted import WeightedLayer
from core.quant.state import check_checkpoint
from core.workflow.overrides import assign, chosen_slots, no_match_remedy

_Module = TypeVar("_Module", bound=nn.Module)
Globs = str | Iterable[str] | None
_TABLES = (nn.Embedding, nn.EmbeddingBag)


@strict_keywords
def quantize_layers(
    model: _Module,
    *,
    weight_quant: Quant,
    input_quant: Quant = None,
    include: Globs = None,
    exclude: Globs = None,
    embedding_quant: Quant = None,
    overrides: Mapping[str, Quant] | None = None,
) -> _Module:
    """A copy of `model` whose layers with weights are quantized. Nothing is traced, so its methods work.

    Args:
        model: It is left as it was.
        weight_quant: The spec for the weights. Each layer gets a copy of a Quantizer.
        input_quant: The same for each layer's input, or None. The copy then needs calibration or training.
        include: Globs for the layers to quantize, or for modules that hold them. None means all.
        exclude: The same for those to leave in float.
        embedding_quant: The spec for embeddings. Without it they stay float, unless a glob in `include` matches
            nothing but embeddings, or the model has no other layer. They then get `weight_quant`.
        overrides: Specs, or None for float, under globs such as `"lm_head.weight_quant"`.
    """
    model, name = unwrap(model), type(unwrap(model)).__name__  # type: ignore[assignment]
    with isolated():
        holder = nn.ModuleDict({"model": copy_of(model)})
        layers = dict(_candidates(holder["model"]))
        chosen: set[nn.Module] = set()
        for matches in _matching(layers, "*" if include is None else include, "include") if layers else ():
            others = {layer for layer in matches if not isinstance(layer, _TABLES)}
            chosen |= others if others and embedding_quant is None else matches
        chosen = chosen.difference(*_matching(layers, exclude or (), "exclude"))
        twins: dict[nn.Module, nn.Module] = {}
        skipped, shared = [], dict[Any, Quant]()
        for path, layer in layers.items():
            if layer not in chosen or layer in twins:
                continue
            twin = _twin(layer, holder)
            if twin is None:
                skipped.append(path or name)
                continue
            twins[layer] = twin
            for inner_path, inner in twin.named_modules(prefix=path):
                if isinstance(inner, QuantEmbedding):
                    _assign(inner, inner_path, weight_quant=own_copy(embedding_quant or weight_quant))
                elif isinstance(inner, WeightedLayer) and (inner is twin or isinstance(twin, CompositeLayer)):
                    own = shared.get(tie_of(inner)) or own_copy(weight_quant)
                    _assign(inner, inner_path, weight_quant=own, input_quant=own_copy(input_quant))
                    shared[tie_of(inner)] = inner.weight_quant
        if not twins:
            remedy = "Choose float linear, convolution, attention, recurrent or embedding layers."
            raise ConfigError("no layer is left to quantize.", remedy, name)
        for module in list(holder.modules()):
            module._modules.update({key: twins[child] for key, child in module._modules.items() if child in twins})
            _close_fast_path(module)
        for slot, (path, quant) in chosen_slots(holder["model"], {} if overrides is None else overrides, ()).items():
            assign(slot, path, quant, is_unsigned=False)
        later = [
            x
            for old, new in twins.items()
            if isinstance(old, LATER_LAYERS)
            for x in new.modules()
            if isinstance(x, WeightedLayer)
        ]
        is_revised = later and not all(isinstance(old, LATER_LAYERS) for old in twins)
        if is_revised:
            note_revision(holder["model"], [(layer, slot) for layer in later for slot in slots_of(layer)], ())
        holder["model"].register_load_state_dict_pre_hook(follow_checkpoint if is_revised else check_checkpoint)
    if skipped:
        remedy = "Name them in `exclude` if that is fine. `core.quantize` can look inside more layers."
        warn(f"{some_of(skipped)} stay in float, as no quantized layer computes what they do.", remedy, name)
    return holder["model"]  # type: ignore[return-value]


def _assign(layer: QuantLayer, path: str, **quants: Quant) -> None:
    for slot, quant in quants.items():
        assign((layer, slot), f"{path}.{slot}".lstrip("."), quant, is_unsigned=False)


def _candidates(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """The float layers with a matrix of weights. Attention reads its `out_proj`'s weight, and never calls it."""
    hidden = {child for x in model.modules() if isinstance(x, nn.MultiheadAttention) for child in x.children()}
    for path, layer in model.named_modules(remove_duplicate=False):
        is_matrix = isinstance(layer, (*MATRIX_LAYERS, *_TABLES)) or is_transposed_linear(layer)
        if is_matrix and layer not in hidden and not isinstance(layer, QuantLayer | CompositeLayer):
            yield path, layer


def _matching(layers: dict[str, nn.Module], globs: Any, option: str) -> list[set[nn.Module]]:
    """The layers that each glob matches."""
    globs = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    require(all(isinstance(glob, str) for glob in globs), "quantize_layers", option, globs, "a glob or a list of globs")
    found = []
    for glob in globs:
        matches = {layer for path, layer in layers.items() if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")}
        if not matches:
            cause = f"{glob!r} in `{option}` matches no float layer with weights."
            raise ConfigError(cause, no_match_remedy(glob, layers), "quantize_layers")
        found.append(matches)
    return found


def _twin(layer: Any, model: nn.Module) -> nn.Module | None:
    if not is_transposed_linear(layer):
        return weighted_twin(layer) or embedding_twin(layer) or composite_twin(layer)
    if any(x is layer.weight for other in model.modules() if other is not layer for x in other.parameters(False)):
        return None  # in another layout it would no longer be tied
    return taking_over(transposed_twin(layer.weight, layer.bias), layer, "weight", "bias")


def _close_fast_path(module: nn.Module) -> None:
    """In eval mode, torch's encoder hands its layers' float weights to one fused kernel, past their quantizers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
