"""The specs that users write. Each is a frozen value, from which a layer builds its own Quantizer."""

import math
from abc import ABC, abstractmethod
from typing import Any

import attrs

from core._options import fills_new_fields, is_whole, require, strict_options
from core.errors import ConfigError
from core.kernels import ROUNDING
from core.quant.base import Quantizer
from core.quant.format import Format, Role
from core.quant.learned_bits import LearnedBits, SizedQuantizer
from core.quant.narrowing import TruncQuantizer
from core.quant.quantizers import BiasQuantizer, FixedQuantizer, FollowingQuantizer, RuleQuantizer, TrackingQuantizer
from core.quant.scale_rules import AbsMax, AbsMean, Fixed, Learned, MinMax, ScaleRule, as_rule

_ONE_BIT_REMEDY = "Use `Binary()` for -1 and +1, or `Int(1, signed=False)` for 0 and 1."
_PAIRS_NEED = "None, or a symmetric signed format of a fixed width, with `AbsMax()` and rounding to nearest"


class Spec(ABC):
    @abstractmethod
    def build(self, role: Role) -> Quantizer:
        """A new quantizer for the tensor that `role` describes."""


@strict_options
@fills_new_fields
@attrs.frozen(kw_only=True)
class Int(Spec):
    """Integers: `code = clamp(round(x / scale) + zero_point)`.

    Attributes:
        bits: From 1 (unsigned only) to 32, or `LearnedBits`.
        signed: None is unsigned for an asymmetric grid or after a function that is never negative, else signed.
        narrow: Leaves out the lowest signed or the highest unsigned code. None is narrow for symmetric, signed weights.
        symmetric: False adds a zero point.
        per_channel: One scale for each output channel of a weight, or each channel of an activation.
        power_of_two: Scales are powers of two.
        rounding: `half_even`, `half_up`, `half_away`, `floor`, `ceil` or `to_zero`.
        scale: A scale rule. None is `Learned()` for an activation, and under `LearnedBits`. For another weight it is
            `AbsMax()`, or `MinMax()` if asymmetric.
        pair_limit: For a weight: the scale widens until no two neighbouring codes add up to more than this in size.
            Neighbours are at 2i and 2i + 1, in the order (kernel, input channel). With 128, products with uint8 inputs
            fit the 16 bits in which x86 without VNNI adds each pair.
    """

    bits: int | LearnedBits = attrs.field(kw_only=False)
    signed: bool | None = None
    narrow: bool | None = None
    symmetric: bool = True
    per_channel: bool = False
    power_of_two: bool = False
    rounding: str = "half_even"
    scale: ScaleRule | None = attrs.field(default=None, converter=as_rule)
    pair_limit: int | None = None

    def __attrs_post_init__(self) -> None:
        require_bits(self, "bits", self.bits)
        for option in ("signed", "narrow"):
            value = getattr(self, option)
            require(value is None or isinstance(value, bool), self, option, value, "True, False or None")
        require(isinstance(self.symmetric, bool), self, "symmetric", self.symmetric, "True or False")
        known = isinstance(self.rounding, str) and self.rounding in ROUNDING
        require(known, self, "rounding", self.rounding, f"one of {', '.join(ROUNDING)}")
        if self.bits == 1 and (self.signed or self.narrow):
            raise ConfigError("one bit can be neither signed nor narrow.", _ONE_BIT_REMEDY, "Int")
        _check_scale(self, self.symmetric)
        if isinstance(self.bits, LearnedBits) and isinstance(self.scale, Fixed) and not self.symmetric:
            cause = "a zero point on a fixed scale cannot follow a learned width."
            raise ConfigError(cause, "Use `symmetric=True`, or another scale rule.", "Int")
        if (limit := self.pair_limit) is not None:
            require(is_whole(limit) and limit > 1, self, "pair_limit", limit, "a whole number above 1, or None")
            require(self._can_limit_pairs, self, "pair_limit", limit, _PAIRS_NEED)

    @property
    def _can_limit_pairs(self) -> bool:
        follows = self.scale in (None, AbsMax()) and not isinstance(self.bits, LearnedBits)
        return follows and self.symmetric and self.signed is not False and self.rounding.startswith("half")

    def build(self, role: Role) -> Quantizer:
        signed = (role.signed and self.symmetric) if self.signed is None else self.signed
        if self.bits == 1 and signed:
            raise ConfigError("this tensor is signed, and one bit holds no signed integer.", _ONE_BIT_REMEDY, role.name)
        narrow = (role.kind == "weight" and signed and self.symmetric) if self.narrow is None else self.narrow
        bits = _initial(self.bits)
        form = Format(bits=bits, signed=signed, narrow=narrow, symmetric=self.symmetric, rounding=self.rounding)
        if self.pair_limit is not None and role.kind != "weight":
            raise ConfigError("`pair_limit` is for weights.", "Leave it out.", role.name)
        form = attrs.evolve(form, pair_limit=self.pair_limit)
        learns = role.kind == "activation" or isinstance(self.bits, LearnedBits)
        default = Learned() if learns else AbsMax() if self.symmetric else MinMax()
        return _with_bits(_build(self, form, default, role), self.bits)


@attrs.frozen(kw_only=True)
class _SignSpec(Spec):
    scale: ScaleRule | None = attrs.field(default=None, converter=as_rule)
    per_channel: bool = False
    power_of_two: bool = False

    def __attrs_post_init__(self) -> None:
        _check_scale(self, symmetric=True)

    def _build(self, form: Format, role: Role) -> Quantizer:
        return _build(self, form, Fixed(1.0) if role.kind == "activation" else AbsMean(), role)


@strict_options
@attrs.frozen(kw_only=True)
class Binary(_SignSpec):
    """`scale` where `x >= 0`, else `-scale`. The default is `AbsMean()` for a weight and `Fixed(1)` otherwise."""

    def build(self, role: Role) -> Quantizer:
        return self._build(Format(kind="binary", bits=1, signed=True, narrow=False), role)


@strict_options
@attrs.frozen(kw_only=True)
class Ternary(_SignSpec):
    """The nearest of `-scale`, 0 and `scale`, with ties going to 0. The default scales are those of `Binary`."""

    def build(self, role: Role) -> Quantizer:
        return self._build(Format(bits=2, signed=True, narrow=True), role)


@strict_options
@attrs.frozen
class IntBias(Spec):
    """A bias on the accumulator's grid, input scale x weight scale, as integer hardware holds it.

    The input scale comes from a QuantTensor input or from the layer's `input_quant`. Where the bias would not fit in
    `bits`, the weight's scale widens, unless it is `Fixed`.
    """

    bits: int = 32

    def __attrs_post_init__(self) -> None:
        if isinstance(self.bits, LearnedBits):
            cause = "its width cannot be learned, since the weight's scale widens until the bias fits."
            raise ConfigError(cause, "Pass a number, or use `Int(LearnedBits(8))` for the bias.", "IntBias")
        require(is_whole(self.bits) and 2 <= self.bits <= 32, self, "bits", self.bits, "a whole number from 2 to 32")

    def build(self, role: Role) -> Quantizer:
        if role.kind != "bias":
            raise ConfigError("IntBias quantizes only a bias.", f"Use `Int({self.bits})` here.", role.name)
        return BiasQuantizer(int(self.bits))


@strict_options
@attrs.frozen
class Trunc(Spec):
    """Drops low bits from a QuantTensor until `bits` are left, as a shift to the right does. The scale grows to match.

    The width that it starts from is that of the input's format, whatever the values. As the `output_quant` of an
    average pool, it makes the pool that hardware builds: a sum and a shift.
    """

    bits: int | LearnedBits

    def __attrs_post_init__(self) -> None:
        require_bits(self, "bits", self.bits)

    def build(self, role: Role) -> Quantizer:
        if role.kind != "activation":
            raise ConfigError(f"a {role.kind} has no bits to drop yet.", f"Use `Int({self.bits})` here.", role.name)
        return _with_bits(TruncQuantizer(_initial(self.bits)), self.bits)


def require_bits(owner: object, option: str, bits: Any) -> None:
    holds = isinstance(bits, LearnedBits) or (is_whole(bits) and 1 <= bits <= 32)
    require(holds, owner, option, bits, "a whole number from 1 to 32, or `LearnedBits(initial)`")


def _initial(bits: int | LearnedBits) -> int:
    return int(bits.initial if isinstance(bits, LearnedBits) else bits)


def _with_bits(quantizer: SizedQuantizer, bits: int | LearnedBits) -> Quantizer:
    if isinstance(bits, LearnedBits):
        quantizer.learn_bits(bits)
    return quantizer


def _fixed_part(rule: ScaleRule | None) -> Fixed | None:
    start = rule.init if isinstance(rule, Learned) else rule
    return start if isinstance(start, Fixed) else None


def _check_scale(spec: Int | _SignSpec, symmetric: bool) -> None:
    for option in ("per_channel", "power_of_two"):
        require(isinstance(getattr(spec, option), bool), spec, option, getattr(spec, option), "True or False")
    rule = spec.scale
    require(rule is None or isinstance(rule, ScaleRule), spec, "scale", rule, "a rule, such as Fixed(0.5) or AbsMax()")
    if isinstance(rule, Fixed) and spec.power_of_two:
        exact = all(math.frexp(value)[0] == 0.5 for value in rule.values)
        require(exact, spec, "scale", rule, "a power of two, or `power_of_two=False`")
    if fixed := _fixed_part(rule):
        require(len(fixed.values) == 1 or spec.per_channel, spec, "scale", rule, "one value, or `per_channel=True`")
        require(not (symmetric and fixed.zero_point), spec, "scale", rule, "`symmetric=False` with a zero point")


def _build(spec: Int | _SignSpec, form: Format, default: ScaleRule, role: Role) -> RuleQuantizer:
    if spec.per_channel and role.channels is None:
        cause = "`per_channel=True` needs the number of channels when the layer is built."
        raise ConfigError(cause, role.per_channel_remedy, role.name)
    channels = role.channels if spec.per_channel else None
    form = attrs.evolve(form, power_of_two=spec.power_of_two, channels=channels, axis=role.axis)
    rule = spec.scale or default
    if fixed := _fixed_part(rule):
        if len(fixed.values) not in (1, channels):
            cause = f"there are {len(fixed.values)} fixed scales for {channels} channels."
            raise ConfigError(cause, "Give one scale, or one for each channel.", role.name)
        if not form.min_code <= (fixed.zero_point or 0) <= form.max_code:
            cause = f"the zero point {fixed.zero_point} is not a code of this grid."
            raise ConfigError(cause, f"Choose one from {form.min_code} to {form.max_code}.", role.name)
    if isinstance(rule, Fixed) and (form.symmetric or rule.zero_point is not None):
        return FixedQuantizer(form, rule, role)
    tracks = role.kind == "activation" or isinstance(rule, Learned)
    return (TrackingQuantizer if tracks else FollowingQuantizer)(form, rule, role)
