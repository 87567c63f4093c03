"""Quantizes a model's layers one by one, and keeps its code."""

import copy
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from core._options import require, strict_keywords
from core.errors import ConfigError, some_of, warn
from core.graph.inputs import unwrap
from core.graph.isolation import copy_of, isolated
from core.nn import QuantLayer
from core.nn.conversion import MATRIX_LAYERS, is_transposed_linear, taking_over, tie_of, transposed_twin, weighted_twin
from core.nn.layer import Quant
from core.nn.weighted import WeightedLayer
from core.quant import Quantizer
from core.quant.state import check_checkpoint
from core.workflow.overrides import assign, no_match_remedy

_Module = TypeVar("_Module", bound=nn.Module)
Globs = str | Iterable[str] | None


@strict_keywords
def quantize_layers(
    model: _Module, *, weight_quant: Quant, input_quant: Quant = None, include: Globs = None, exclude: Globs = None
) -> _Module:
    """A copy of `model` whose convolutions and linear layers are quantized. Nothing is traced, so its methods work.

    Args:
        model: It is left as it was.
        weight_quant: The spec for the weights. Each layer gets a copy of a Quantizer.
        input_quant: The same for each layer's input, or None. The copy then needs calibration or training.
        include: Globs for the layers to quantize, or for modules that hold them. None means all.
        exclude: The same for those to leave in float.
    """
    model, name = unwrap(model), type(unwrap(model)).__name__  # type: ignore[assignment]
    with isolated():
        holder = nn.ModuleDict({"model": copy_of(model)})
        layers = dict(_candidates(holder["model"]))
        chosen = _matching(layers, include, "include") if include is not None else set(layers.values())
        chosen -= _matching(layers, exclude or (), "exclude")
        twins: dict[nn.Module, WeightedLayer] = {}
        skipped, shared = [], dict[Any, Quant]()
        for path, layer in layers.items():
            if layer not in chosen or layer in twins:
                continue
            twin = _twin(layer, holder)
            if twin is None:
                skipped.append(path or name)
                continue
            quants = {"weight_quant": shared.get(tie_of(twin)) or _own(weight_quant), "input_quant": _own(input_quant)}
            for slot, quant in quants.items():
                assign((twin, slot), f"{path}.{slot}".lstrip("."), quant, is_unsigned=False)
            twins[layer], shared[tie_of(twin)] = twin, twin.weight_quant
        if not twins:
            remedy = "Choose float linear layers, 1-D or 2-D convolutions, or GPT-2's `Conv1D`."
            raise ConfigError("no layer is left to quantize.", remedy, name)
        for module in list(holder.modules()):
            module._modules.update({key: twins[child] for key, child in module._modules.items() if child in twins})
            _close_fast_path(module)
        holder["model"].register_load_state_dict_pre_hook(check_checkpoint)
    if skipped:
        remedy = "Name them in `exclude` if that is fine. `core.quantize` can look inside more layers."
        warn(f"{some_of(skipped)} stay in float, as no quantized layer computes what they do.", remedy, name)
    return holder["model"]  # type: ignore[return-value]


def _candidates(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """The float layers with a matrix of weights. Attention reads its `out_proj`'s weight, and never calls it."""
    hidden = {child for x in model.modules() if isinstance(x, nn.MultiheadAttention) for child in x.children()}
    for path, layer in model.named_modules(remove_duplicate=False):
        is_matrix = isinstance(layer, MATRIX_LAYERS) or is_transposed_linear(layer)
        if is_matrix and layer not in hidden and not isinstance(layer, QuantLayer):
            yield path, layer


def _matching(layers: dict[str, nn.Module], globs: Any, option: str) -> set[nn.Module]:
    globs = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    require(all(isinstance(glob, str) for glob in globs), "quantize_layers", option, globs, "a glob or a list of globs")
    found: set[nn.Module] = set()
    for glob in globs:
        matches = {layer for path, layer in layers.items() if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")}
        if not matches:
            cause = f"{glob!r} in `{option}` matches no convolution or linear layer."
            raise ConfigError(cause, no_match_remedy(glob, layers), "quantize_layers")
        found |= matches
    return found


def _twin(layer: Any, model: nn.Module) -> WeightedLayer | None:
    if not is_transposed_linear(layer):
        return weighted_twin(layer)
    if any(x is layer.weight for other in model.modules() if other is not layer for x in other.parameters(False)):
        return None  # in another layout it would no longer be tied
    return taking_over(transposed_twin(layer.weight, layer.bias), layer, "weight", "bias")


def _own(quant: Quant) -> Quant:
    return copy.deepcopy(quant) if isinstance(quant, Quantizer) else quant


def _close_fast_path(module: nn.Module) -> None:
    """In eval mode, torch's encoder hands its layers' float weights to one fused kernel, past their quantizers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
