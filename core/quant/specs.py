"""The specs that users write. Each is a frozen value, from which a layer builds its own Quantizer."""

from abc import ABC, abstractmethod
from typing import Any

import attrs

from core._options import fills_new_fields, is_whole, require, strict_options
from core.errors import ConfigError
from core.quant.base import Quantizer
from core.quant.format import Format, Role
from core.quant.learned_bits import LearnedBits, SizedQuantizer
from core.quant.narrowing import TruncQuantizer
from core.quant.quantizers import BiasQuantizer
from core.quant.scale_options import built, check_blocks, check_rounding, check_scale
from core.quant.scale_rules import AbsMax, AbsMean, Fixed, Learned, MinMax, ScaleRule, as_rule

_ONE_BIT_REMEDY = "Use `Binary()` for -1 and +1, or `Int(1, signed=False)` for 0 and 1."
_PAIRS_NEED = "None, or a symmetric signed format of a fixed width, with `AbsMax()`, rounding to nearest and no groups"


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
        rounding: `half_even`, `half_up`, `half_away`, `floor`, `ceil` or `to_zero`. `stochastic` draws in training,
            and is `half_even` in eval mode.
        scale: A scale rule. None is `Learned()` for an activation, under `LearnedBits` and with
            `accumulator_bits`. For another weight, and with `dynamic`, it is `AbsMax()`, or `MinMax()` if asymmetric.
        pair_limit: For a weight: the scale widens until no two neighbouring codes add up to more than this in size.
            Neighbours are at 2i and 2i + 1, in the order (kernel, input channel). With 128, products with uint8 inputs
            fit the 16 bits in which x86 without VNNI adds each pair.
        group_size: One scale for each group of this many: along a weight's inputs, or an activation's features. The
            last group may be short.
        dynamic: For an activation: the scale is found at each call, for each token or else for each group.
        accumulator_bits: For a weight: the scale widens until no input can take any partial sum of products, with an
            `IntBias`, past a signed integer of this width.
        overflow: `saturate`, or `wrap` to keep a code's lowest bits, as `ap_fixed` does by default.
        scale_type: `float16` or `bfloat16`, if the file holds its scales so. Each is rounded to that type. With a zero
            point, float16 leaves room for its digits, so that the offset `scale * zero_point` is exact too.
        signed_scale: Whether a scale may be negative, so that the side with the larger values gets
            the extra code. The grid shows that as a zero point of -1.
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
    group_size: int | None = None
    dynamic: bool = False
    accumulator_bits: int | None = None
    overflow: str = "saturate"
    scale_type: str | None = None
    signed_scale: bool = False

    def __attrs_post_init__(self) -> None:
        require_bits(self, "bits", self.bits)
        self._check_stored_scale()
        for option in ("signed", "narrow"):
            value = getattr(self, option)
            require(value is None or isinstance(value, bool), self, option, value, "True, False or None")
        require(isinstance(self.symmetric, bool), self, "symmetric", self.symmetric, "True or False")
        check_rounding(self)
        if self.bits == 1 and (self.signed or self.narrow):
            raise ConfigError("one bit can be neither signed nor narrow.", _ONE_BIT_REMEDY, "Int")
        check_blocks(self)
        check_scale(self, self.symmetric)
        require(self.overflow in ("saturate", "wrap"), self, "overflow", self.overflow, "'saturate' or 'wrap'")
        if self.overflow == "wrap":
            require(not self.narrow, self, "narrow", True, "False or None, since wrapping around reaches every code")
        if self.accumulator_bits is not None:
            self._check_accumulator(self.accumulator_bits)
        if isinstance(self.bits, LearnedBits) and isinstance(self.scale, Fixed) and not self.symmetric:
            cause = "a zero point on a fixed scale cannot follow a learned width."
            raise ConfigError(cause, "Use `symmetric=True`, or another scale rule.", "Int")
        if (limit := self.pair_limit) is not None:
            require(is_whole(limit) and limit > 1, self, "pair_limit", limit, "a whole number above 1, or None")
            require(self._can_limit_pairs, self, "pair_limit", limit, _PAIRS_NEED)

    def _check_stored_scale(self) -> None:
        kind, is_signed = self.scale_type, self.signed_scale
        require(kind in (None, "float16", "bfloat16"), self, "scale_type", kind, "'float16', 'bfloat16' or None")
        require(isinstance(is_signed, bool), self, "signed_scale", is_signed, "True or False")
        has_limits = self.pair_limit or self.accumulator_bits or self.power_of_two or isinstance(self.scale, Fixed)
        is_plain = isinstance(self.bits, int) and 2 <= self.bits <= 8 and not has_limits
        needs = "left out, or go with 2 to 8 bits and a scale that is neither fixed, limited nor a power of two"
        require(kind is None or is_plain, self, "scale_type", kind, needs)
        require(not is_signed or is_plain, self, "signed_scale", is_signed, needs)
        has_both_ends = self.symmetric and self.signed is not False and not self.narrow
        require(not is_signed or has_both_ends, self, "signed_scale", is_signed, "False unless signed and symmetric")

    def _check_accumulator(self, bits: int) -> None:
        require(
            is_whole(bits) and 2 <= bits <= 48, self, "accumulator_bits", bits, "a whole number from 2 to 48, or None"
        )
        needs = {
            "symmetric": (self.symmetric, "True"),
            "group_size": (self.group_size is None, "None"),
            "overflow": (self.overflow == "saturate", "'saturate'"),
            "rounding": (self.rounding.startswith(("half", "to_zero")), "a mode that rounds to nearest, or 'to_zero',"),
            "scale": (not isinstance(self.scale, Fixed), "a rule that can widen, such as `Learned()`,"),
        }
        for option, (holds, expected) in needs.items():
            require(holds, self, option, getattr(self, option), f"{expected} together with `accumulator_bits`")

    @property
    def _can_limit_pairs(self) -> bool:
        follows = self.scale == AbsMax() or (self.scale is None and self.accumulator_bits is None)
        follows = follows and not isinstance(self.bits, LearnedBits) and self.group_size is None
        return follows and self.symmetric and self.signed is not False and self.rounding.startswith("half")

    def build(self, role: Role) -> Quantizer:
        signed = (role.signed and self.symmetric) if self.signed is None else self.signed
        if self.bits == 1 and signed:
            raise ConfigError("this tensor is signed, and one bit holds no signed integer.", _ONE_BIT_REMEDY, role.name)
        is_balanced = role.kind == "weight" and signed and self.symmetric and self.overflow == "saturate"
        narrow = is_balanced if self.narrow is None else self.narrow
        bits = _initial(self.bits)
        form = Format(bits=bits, signed=signed, narrow=narrow, symmetric=self.symmetric, rounding=self.rounding)
        limits: dict[str, Any] = {"pair_limit": self.pair_limit, "accumulator_bits": self.accumulator_bits}
        for option in (option for option, limit in limits.items() if limit is not None):
            if role.kind != "weight":
                raise ConfigError(f"`{option}` is for weights.", "Leave it out.", role.name)
            if option == "accumulator_bits" and not role.is_summed:
                raise ConfigError("this layer cannot limit an accumulator.", "Leave out `accumulator_bits`.", role.name)
            form = attrs.evolve(form, **{option: int(limits[option])})  # type: ignore[arg-type]
        form = attrs.evolve(form, overflow=self.overflow, scale_type=self.scale_type)
        if self.signed_scale:
            form = attrs.evolve(form, signed=True, narrow=False, symmetric=False, signed_scale=True)
        learns = role.kind == "activation" or isinstance(self.bits, LearnedBits) or self.accumulator_bits is not None
        default = Learned() if learns and not self.dynamic else AbsMax() if form.symmetric else MinMax()
        return _with_bits(built(self, form, default, role), self.bits)


@attrs.frozen(kw_only=True)
class _SignSpec(Spec):
    scale: ScaleRule | None = attrs.field(default=None, converter=as_rule)
    per_channel: bool = False
    power_of_two: bool = False

    def __attrs_post_init__(self) -> None:
        check_scale(self, symmetric=True)

    def _build(self, form: Format, role: Role) -> Quantizer:
        return built(self, form, Fixed(1.0) if role.kind == "activation" else AbsMean(), role)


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
