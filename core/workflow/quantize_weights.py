"""`quantize` for a target that needs no trace."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from core.backend import WeightsManager
from core.backend.report import raise_errors
from core.errors import ConfigError, grouped_warnings
from core.graph.inputs import Inputs
from core.graph.isolation import isolated
from core.graph.sites.costs import UNTRACED
from core.nn import QuantEmbedding, WeightedLayer
from core.nn.layer import Quant
from core.ptq.widths import ORIGIN, Widths
from core.quant import Int
from core.quant.quantizers import TrackingQuantizer
from core.quant.specs import Spec
from core.workflow.overrides import assign, chosen_slots
from core.workflow.quantize_layers import quantize_layers
from core.workflow.targets import Target, manager_for


def quantize_weights(
    model: nn.Module, manager: type[WeightsManager], weight: Int, embedding: Int | None, overrides: Any, check: bool
) -> nn.Module:
    """The result is float32, in which the file's values are exact."""
    manager.accept(model)
    result = quantize_layers(model, weight_quant=Int(8), embedding_quant=Int(8)).float()
    layers = {path: x for path, x in result.named_modules() if isinstance(x, WeightedLayer | QuantEmbedding)}
    tables = {id(x.weight) for x in layers.values() if isinstance(x, QuantEmbedding)}
    chosen = chosen_slots(result, overrides, ())
    choices = {id(layer.weight): quant for (layer, slot), (_, quant) in chosen.items() if slot == "weight_quant"}
    with isolated(), torch.no_grad(), grouped_warnings():
        manager.adapt(result)
        shared: dict[int, Quant] = {}
        for path, layer in layers.items():
            key = id(layer.weight)
            quant: Quant = choices.get(key, embedding if key in tables else weight)
            if isinstance(quant, Spec) or key not in choices:
                quant = manager.spec_for(result, path, quant if isinstance(quant, Spec) else None)
            assign((layer, "weight_quant"), f"{path}.weight_quant", shared.get(key, quant), is_unsigned=False)
            if isinstance(quantizer := layer.weight_quant, TrackingQuantizer) and not quantizer.has_scale:
                quantizer.start_from(*quantizer.fit_to(layer.weight))  # or else each call would search
            shared[key] = quantizer
        for slot, (name, other) in chosen.items():
            if slot[1] != "weight_quant":
                assign(slot, name, other, is_unsigned=False)
    if embedding is not None and not any(shared[key] for key in tables):
        cause = f"target '{manager.name}' keeps its embeddings in float."
        raise ConfigError(cause, "Leave out `embedding_bits`.", type(model).__name__)
    vars(result).update({ORIGIN: WeightsOrigin(manager, weight.group_size, dict(overrides)), UNTRACED: True})
    if check:
        raise_errors(manager.check(result))
    return result


class WeightsOrigin(Widths):
    """Gives `allocate_bits` the target's formats. It is pickled with the model, and then names its target."""

    def __init__(self, target: Target, group_size: int | None, overrides: Mapping[str, Quant]) -> None:
        self._target, self._group_size, self._overrides = target, group_size, overrides

    def __deepcopy__(self, memo: Any) -> "WeightsOrigin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._target if isinstance(self._target, str) else self._target.name
        return WeightsOrigin, (name, self._group_size, self._overrides)

    @property
    def overrides(self) -> Mapping[str, Quant]:
        return self._overrides

    def spec(self, model: nn.Module, path: str, bits: int) -> Spec:
        manager: Any = manager_for(self._target)
        with grouped_warnings() as held:
            spec: Spec | None = manager.spec_for(model, path, Int(bits, group_size=self._group_size))
            held.clear()
        if spec is None:
            raise ConfigError(f"the target has no format of {bits} bits for it.")
        return spec

    def refusals(self, model: nn.Module, example: Inputs) -> Mapping[str, str]:
        problems = manager_for(self._target).check(model).problems
        return {each.layer: each.message for each in problems if each.severity == "error"}
