"""The spec of each tensor, from a target's recipe and the options of `quantize`."""

from typing import Any, NamedTuple

import attrs
from torch import nn

from core._options import is_whole, require
from core.errors import ConfigError
from core.nn import QuantScaleBias
from core.nn.weighted import WeightedLayer
from core.quant import Binary, Int, IntBias, LearnedBits, Recipe
from core.quant.specs import Spec, require_bits

Bits = int | LearnedBits

_MIN_GAIN_BITS = 8
_NO_CLIPPING_BITS = 4  # from here up, a search for a group's scale gains little over its extremes


class Place(NamedTuple):
    """Where a layer with weights stands: how many such layers read its input, and its name in a `Recurrence`."""

    readers: int = 1
    in_loop: str | None = None


def _plain(bits: Any) -> Any:
    return int(bits) if is_whole(bits) else bits


@attrs.frozen(kw_only=True)
class Formats:
    recipe: Recipe
    weight_bits: Bits = attrs.field(converter=_plain)
    act_bits: Bits | None = attrs.field(converter=_plain)
    embedding_bits: Bits | None = attrs.field(converter=_plain)
    group_size: int | None = attrs.field(converter=_plain)
    dynamic: bool
    accumulator_bits: int | None = attrs.field(converter=_plain)

    def __attrs_post_init__(self) -> None:
        for option in ("weight_bits", "act_bits", "embedding_bits"):
            if option == "weight_bits" or getattr(self, option) is not None:
                require_bits("quantize", option, getattr(self, option))
        require(isinstance(self.dynamic, bool), "quantize", "dynamic", self.dynamic, "True or False")
        try:
            Int(8, group_size=self.group_size, accumulator_bits=self.accumulator_bits)
        except ConfigError as error:
            raise ConfigError(error.cause, error.remedy, "quantize") from None
        if self.act_bits is None and (self.dynamic or self.accumulator_bits is not None):
            cause = f"`{'dynamic' if self.dynamic else 'accumulator_bits'}` needs quantized activations."
            raise ConfigError(cause, "Leave it out, or give `act_bits` a width.", "quantize")
        if self.weight_bits == 1 and (self.group_size or self.accumulator_bits):
            cause = f"binary weights take no `{'group_size' if self.group_size else 'accumulator_bits'}`."
            raise ConfigError(cause, "Leave it out, or use `weight_bits=2`.", "quantize")

    @property
    def needs_calibration(self) -> bool:
        return self.act_bits is not None and not self.dynamic

    def weight(self, layer: WeightedLayer) -> Spec:
        bits, is_gain = self.weight_bits, isinstance(layer, QuantScaleBias)
        spec = self.recipe.weight_spec(max(bits, _MIN_GAIN_BITS) if is_gain and isinstance(bits, int) else bits)
        if not isinstance(spec, Int):
            return spec
        inputs, outputs, groups, _ = layer.weight_layout
        if is_gain:  # each weighs on a whole channel, and a float scale for each would leave it as it is
            spec = attrs.evolve(spec, per_channel=spec.per_channel and (spec.power_of_two or self.recipe.quantize_all))
        if is_gain or getattr(layer, "transposed", False) or inputs == outputs == groups:  # it adds no pairs
            spec = attrs.evolve(spec, pair_limit=None)
        if self.accumulator_bits is not None:
            return attrs.evolve(spec, symmetric=True, pair_limit=None, accumulator_bits=self.accumulator_bits)
        if self.group_size is not None and (isinstance(layer, nn.Linear) or inputs // groups >= self.group_size):
            follows = isinstance(bits, int) and bits >= _NO_CLIPPING_BITS
            return attrs.evolve(
                spec, group_size=self.group_size, pair_limit=None, scale=None if follows else spec.scale
            )
        return spec if self.act_bits is not None else attrs.evolve(spec, pair_limit=None)

    def bias(self) -> Spec | None:
        return None if isinstance(self.recipe.bias, IntBias) and not self.needs_calibration else self.recipe.bias

    def embedding(self) -> Spec:
        """A scale for each row, or for each group of a narrow one."""
        bits, power_of_two = self.embedding_bits, self.recipe.weight.power_of_two
        assert bits is not None
        if bits == 1:
            return Binary(per_channel=True, power_of_two=power_of_two)
        is_narrow = isinstance(bits, int) and bits < 8
        size = self.group_size if is_narrow else None
        return Int(bits, per_channel=True, symmetric=not is_narrow, power_of_two=power_of_two, group_size=size)

    def run_time_input(self, layer: WeightedLayer, weight: Any, place: Place) -> Spec | None:
        """`weight` is what the layer's `weight_quant` was given."""
        if not isinstance(weight, Spec) or place.in_loop == "projection":
            return None
        if self.recipe.run_time_input is None or self.accumulator_bits is not None or place.in_loop:
            return None if self.act_bits is None else Int(self.act_bits, dynamic=True)
        return self.recipe.run_time_input(layer, weight, self.act_bits, place.readers)
