"""The fixed-point arithmetic of the built-in kernels, which is gemmlowp's, on int64 tensors.

A number in Qn has n integer bits in an int32, so Q0 holds the fractions.
"""

import math

import torch
from torch import Tensor

ONE = 2**31 - 1  # in Q0


def multiplier(real: Tensor | float) -> tuple[Tensor, Tensor]:
    """A mantissa in Q0, from a half up, and an exponent."""
    fraction, exponent = torch.frexp(torch.as_tensor(real, dtype=torch.float64))
    mantissa = (fraction * 2**31 + 0.5).floor().long()
    carries = (mantissa == 2**31).long()
    mantissa, exponent = mantissa >> carries, exponent + carries
    return mantissa * (exponent >= -31), exponent * (exponent >= -31)


def times(a: Tensor, b: Tensor | int, bits: int = 31) -> Tensor:
    """The high half of a doubled product. Ties go up."""
    return (a * b + (1 << (bits - 1))) >> bits


def shifted_right(x: Tensor, shift: Tensor | int) -> Tensor:
    """Ties go away from zero."""
    return x.sign() * ((x.abs() + ((1 << shift) >> 1)) >> shift)


def shifted_left(x: Tensor, shift: int, bits: int = 31) -> Tensor:
    return (x << shift).clamp(-(2**bits), 2**bits - 1)


def scaled(x: Tensor, mantissa: Tensor, exponent: Tensor) -> Tensor:
    """It rounds twice: after the product, and after the shift."""
    return shifted_right(times(x << exponent.clamp(min=0), mantissa), (-exponent).clamp(min=0))


def rescaled(x: Tensor, real: Tensor | float) -> Tensor:
    return scaled(x, *multiplier(real))


def rescaled_with_ties_up(x: Tensor, real: Tensor | float) -> Tensor:
    """As `rescaled`, where the shift is a vector instruction."""
    mantissa, exponent = multiplier(real)
    shift = (-exponent).clamp(min=0)
    return (times(x << exponent.clamp(min=0), mantissa) + ((1 << shift) >> 1)) >> shift


def exp_of_negative(x: Tensor, integer_bits: int) -> Tensor:
    """In Q0: a Taylor series about -1/8 for the last quarter, and a factor for each higher bit."""
    point = 31 - integer_bits
    quarter = 1 << (point - 2)
    last = (x & (quarter - 1)) - quarter
    offset = (last << integer_bits) + (1 << 28)
    square = times(offset, offset)
    higher = shifted_right(times(square, square), 2) + times(square, offset)
    series = offset + shifted_right(times(higher, _fixed(1 / 3)) + square, 1)
    result = _fixed(math.exp(-1 / 8)) + times(series, _fixed(math.exp(-1 / 8)))
    for power in range(-2, integer_bits):
        has_bit = ((last - x) >> (point + power)) & 1 == 1
        result = torch.where(has_bit, times(result, _fixed(math.exp(-(2.0**power)))), result)
    return torch.where(x == 0, ONE, result)


def two_over_one_plus(x: Tensor) -> Tensor:
    """In Q2, of a Q0 from 0 to 1: three steps of Newton's division."""
    half = (x + ONE + 1) >> 1
    result = _fixed(48 / 17, 2) + times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        result = result + shifted_left(times(result, _fixed(1, 2) - times(half, result)), 2)
    return result


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))
