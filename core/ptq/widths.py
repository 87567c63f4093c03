"""Changes the widths of a model's weights."""

import glob
from collections.abc import Hashable, Mapping
from typing import Any

import attrs
from torch import nn

from core.errors import ConfigError
from core.graph.inputs import Inputs
from core.nn import QuantEmbedding, QuantScaleBias
from core.nn.conversion import tie_of
from core.nn.layer import Quant
from core.nn.weighted import WeightedLayer
from core.quant import AbsMean, Binary, Fixed, Int
from core.quant.quantizers import RuleQuantizer, TrackingQuantizer
from core.quant.specs import Spec

ORIGIN = "_quantized_with"  # the attribute under which a model from `quantize` holds its `Widths`
Unit = tuple[str, ...]  # the paths of layers that share their weights, and so one width


class Widths:
    """For a model that knows no target. `quantize` leaves a subclass on its result, which does."""

    def spec(self, model: nn.Module, path: str, bits: int) -> Spec:
        """The layer's present format at another width. Raises `ConfigError` if there is no such format."""
        layer: Any = model.get_submodule(path)
        form, rule = layer.weight_quant.form, layer.weight_quant.rule
        shared = {"per_channel": form.channels is not None, "power_of_two": form.power_of_two}
        if bits == 1 and (form.blocks or form.accumulator_bits):
            raise ConfigError("binary weights take neither groups nor `accumulator_bits`.")
        if bits == 1:
            return Binary(**shared, scale=rule if form.bits == 1 else None)
        if form.bits == 1 or (isinstance(rule, AbsMean) and bits != form.bits):  # those scales suit no more codes
            return Int(bits, **shared)
        names = ("signed", "narrow", "symmetric", "rounding", "accumulator_bits", "overflow", "scale_type")
        options = shared | {name: getattr(form, name) for name in names}
        options |= {"symmetric": True, "signed_scale": True} if form.signed_scale else {}
        groups = {"group_size": form.blocks.size, "per_channel": False} if form.blocks else {}
        return Int(bits, **options | groups, scale=rule, pair_limit=form.pair_limit if bits == form.bits else None)

    def follow(self, model: nn.Module, specs: Mapping[str, Spec], example: Inputs) -> None:
        """Brings the rest of the model into line, after the layers at these paths got these specs."""

    def refusals(self, model: nn.Module, example: Inputs) -> Mapping[str, str]:
        """The target's errors, by layer."""
        return {}

    @property
    def overrides(self) -> Mapping[str, Quant]:
        """Those that the model was made with."""
        return {}


def widths_of(model: nn.Module) -> Widths:
    return vars(model).get(ORIGIN) or Widths()


def units_of(model: nn.Module) -> list[Unit]:
    """The weights with integer formats whose scales come from their values. A batch norm's gains are left out."""
    units: dict[Hashable, list[str]] = {}
    keys: dict[Hashable, Hashable] = {}
    for path, layer in model.named_modules():
        quantizer = getattr(layer, "weight_quant", None)
        if not isinstance(layer, WeightedLayer | QuantEmbedding) or not isinstance(quantizer, RuleQuantizer):
            continue
        is_set = quantizer.form.minifloat or quantizer.learned_bits or quantizer.rule.is_final
        if not (is_set or isinstance(quantizer.rule, Fixed) or isinstance(layer, QuantScaleBias)):
            tie = tie_of(layer)  # type: ignore[arg-type]
            key = keys[tie] = keys[quantizer] = keys.get(tie) or keys.get(quantizer) or quantizer
            units.setdefault(key, []).append(path)
    return [tuple(paths) for paths in units.values()]


@attrs.frozen
class Slots:
    """The quantizers that a model's layers hold, to put them back after a trial."""

    _held: list[tuple[nn.Module, dict[str, Any]]]

    @classmethod
    def of(cls, model: nn.Module) -> "Slots":
        layers = [x for x in model.modules() if isinstance(x, WeightedLayer | QuantEmbedding)]
        return cls([(x, dict(x._modules)) for x in layers])

    def restore(self) -> None:
        for layer, children in self._held:
            layer._modules.clear()
            layer._modules.update(children)


def set_specs(model: nn.Module, specs: Mapping[str, Spec], example: Inputs) -> None:
    """Layers that shared a quantizer each get one, as they would from `overrides`."""
    for path, spec in specs.items():
        layer: Any = model.get_submodule(path)
        layer.weight_quant = spec
        if isinstance(quantizer := layer.weight_quant, TrackingQuantizer):  # or else each call would search
            weight = layer.weight_by_output(layer.weight) if isinstance(layer, WeightedLayer) else layer.weight
            quantizer.start_from(*quantizer.fit_to(weight.float()))
    widths_of(model).follow(model, specs, example)


def as_overrides(specs: Mapping[str, Spec]) -> dict[str, Quant]:
    return {glob.escape(f"{path}.weight_quant".lstrip(".")): spec for path, spec in specs.items()}
