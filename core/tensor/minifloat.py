"""The floating-point formats of a few bits."""

import math
from typing import NamedTuple


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa, with subnormal numbers. `largest` is the greatest finite value."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def finest_step(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    @property
    def widest_step(self) -> float:
        return max(2.0 ** (math.floor(math.log2(self.largest)) - self.mantissa_bits), self.finest_step)


_NAMED = (
    Minifloat("e4m3fn", 4, 3, 7, 448.0),
    Minifloat("e5m2", 5, 2, 15, 57344.0),
    Minifloat("e4m3fnuz", 4, 3, 8, 240.0),
    Minifloat("e5m2fnuz", 5, 2, 16, 57344.0),
    Minifloat("e2m3", 2, 3, 1, 7.5),
    Minifloat("e3m2", 3, 2, 3, 28.0),
    Minifloat("e2m1", 2, 1, 1, 6.0),
)
MINIFLOATS = {each.name: each for each in _NAMED}


def all_finite(exponent_bits: int, mantissa_bits: int, bias: int) -> Minifloat:
    """The format in which no code stands for infinity or NaN."""
    fields = exponent_bits, mantissa_bits, bias, (2 - 2.0**-mantissa_bits) * 2.0 ** (2**exponent_bits - 1 - bias)
    own = Minifloat(f"e{exponent_bits}m{mantissa_bits}b{bias}", *fields)
    return next((each for each in _NAMED if each[1:] == fields), own)
