"""The specs of minifloats, and of the block formats that are built on them."""

from typing import Any

import attrs

from core._options import fills_new_fields, is_whole, require, strict_options
from core.errors import ConfigError
from core.quant.base import Quantizer
from core.quant.block_scales import MX_RULES, BlockRule, SharedExponent, TwoLevel
from core.quant.format import Format, Role
from core.quant.quantizers import FollowingQuantizer
from core.quant.scale_options import built, check_blocks, check_rounding, check_scale, in_blocks
from core.quant.scale_rules import AbsMax, Learned, ScaleRule, as_rule
from core.quant.specs import Spec
from core.tensor.minifloat import MINIFLOATS, Minifloat, all_finite

_MX_BLOCK, _NVFP4_BLOCK = 32, 16
_NAMES = ", ".join(map(repr, MINIFLOATS))
_MOST_BIAS = 64  # so that every value, times a scale, stays a normal float32


@strict_options
@fills_new_fields
@attrs.frozen(kw_only=True)
class Float(Spec):
    """A minifloat times a scale. It saturates, and `scale=Fixed(1.0)` gives the plain format.

    Attributes:
        name: `e4m3fn`, `e5m2`, `e4m3fnuz`, `e5m2fnuz`, `e2m3`, `e3m2` or `e2m1`.
        exponent_bits: Instead of a name, from 1 to 7. Every code of such a format is a finite number.
        mantissa_bits: With `exponent_bits`, from 0 to 15.
        bias: That of the exponent. None is `2 ** (exponent_bits - 1) - 1`.
        per_channel, power_of_two, rounding, scale, group_size, dynamic: As for `Int`.
    """

    name: str | None = attrs.field(default=None, kw_only=False)
    exponent_bits: int | None = None
    mantissa_bits: int | None = None
    bias: int | None = None
    per_channel: bool = False
    power_of_two: bool = False
    rounding: str = "half_even"
    scale: ScaleRule | None = attrs.field(default=None, converter=as_rule)
    group_size: int | None = None
    dynamic: bool = False

    def __attrs_post_init__(self) -> None:
        self._minifloat()
        check_rounding(self)
        check_blocks(self)
        check_scale(self, symmetric=True)

    def _minifloat(self) -> Minifloat:
        fields: Any = self.exponent_bits, self.mantissa_bits, self.bias
        if self.name is not None or fields == (None,) * 3:
            expected = f"one of {_NAMES}; or else `exponent_bits=` and `mantissa_bits=`"
            require(isinstance(self.name, str) and self.name in MINIFLOATS, self, "name", self.name, expected)
            if fields != (None,) * 3:
                raise ConfigError("a name fixes the widths and the bias.", "Pass either the name or those.", "Float")
            return MINIFLOATS[str(self.name)]
        exponent, mantissa, bias = fields
        require(
            is_whole(exponent) and 1 <= exponent <= 7, self, "exponent_bits", exponent, "a whole number from 1 to 7"
        )
        require(
            is_whole(mantissa) and 0 <= mantissa <= 15, self, "mantissa_bits", mantissa, "a whole number from 0 to 15"
        )
        bias, least = 2 ** (exponent - 1) - 1 if bias is None else bias, 2**exponent - 1 - _MOST_BIAS
        require(
            is_whole(bias) and least <= bias <= _MOST_BIAS,
            self,
            "bias",
            bias,
            f"a whole number from {least} to {_MOST_BIAS}",
        )
        return all_finite(int(exponent), int(mantissa), int(bias))

    def build(self, role: Role) -> Quantizer:
        default = Learned() if role.kind == "activation" and not self.dynamic else AbsMax()
        return built(self, _format(self._minifloat(), self.rounding), default, role)


@strict_options
@fills_new_fields
@attrs.frozen
class MX(Spec):
    """The Open Compute Project's microscaling formats: each 32 values share a power of two, found at each call.

    Attributes:
        element: A name that `Float` takes, or `int8`.
        rule: With `a` the block's largest magnitude and `emax` the exponent of the element's largest value, `floor` is
            the standard's `2 ** (floor(log2(a)) - emax)`, which may clip `a`. `ceil` rounds that logarithm up. `even`
            first rounds `a` to the element's mantissa. `rceil` is the least power of two that does not clip.
        rounding: That of the elements, as for `Int`.
    """

    element: str
    rule: str = attrs.field(default="floor", kw_only=True)
    rounding: str = attrs.field(default="half_even", kw_only=True)

    def __attrs_post_init__(self) -> None:
        require(self.element in (*MINIFLOATS, "int8"), self, "element", self.element, f"one of {_NAMES} and 'int8'")
        require(self.rule in MX_RULES, self, "rule", self.rule, f"one of {', '.join(MX_RULES)}")
        check_rounding(self)

    def build(self, role: Role) -> Quantizer:
        return _by_block(
            _format(MINIFLOATS.get(self.element), self.rounding), _MX_BLOCK, SharedExponent(self.rule), role
        )


@strict_options
@fills_new_fields
@attrs.frozen(kw_only=True)
class NVFP4(Spec):
    """Each 16 `e2m1` values share an `e4m3fn` scale, and all share a float32 one. Both are found at each call.

    So the rounding of an activation depends on the largest value in its batch.

    Attributes:
        rounding: That of the elements, as for `Int`.
    """

    rounding: str = "half_even"

    def __attrs_post_init__(self) -> None:
        check_rounding(self)

    def build(self, role: Role) -> Quantizer:
        return _by_block(_format(MINIFLOATS["e2m1"], self.rounding), _NVFP4_BLOCK, TwoLevel(), role)


def _format(minifloat: Minifloat | None, rounding: str) -> Format:
    """None is int8."""
    kind, bits = ("int", 8) if minifloat is None else ("float", minifloat.bits)
    return Format(kind=kind, bits=bits, signed=True, narrow=False, rounding=rounding, minifloat=minifloat)


def _by_block(form: Format, size: int, rule: BlockRule, role: Role) -> Quantizer:
    return FollowingQuantizer(in_blocks(form, role, size, rule), rule, role)
