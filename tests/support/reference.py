"""Quantization in exact rational arithmetic, written apart from the product."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)
ROUND = {
    "half_even": round,
    "half_up": lambda q: math.floor(q + HALF),
    "half_away": lambda q: math.floor(q + HALF) if q >= 0 else math.ceil(q - HALF),
    "floor": math.floor,
    "ceil": math.ceil,
    "to_zero": math.trunc,
}


def code_range(bits, signed, narrow):
    return (-(2 ** (bits - 1)) + narrow, 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)


def code(x, scale, zero_point, low, high, rounding, dtype=np.float32):
    """The division is the one float operation that the contract prescribes."""
    return min(max(ROUND[rounding](Fraction(float(dtype(x) / dtype(scale)))) + zero_point, low), high)
