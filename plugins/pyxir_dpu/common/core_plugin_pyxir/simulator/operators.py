"""The DPU's operators on integers, as Xilinx's reference software computes them. Each returns its result unrounded."""

import functools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

Ints = Sequence[int]
_NONE = (0, 0, 0, 0)


class Fixed(NamedTuple):
    """The values `codes * 2**-position`. `is_sum` marks an accumulator that has not been rounded."""

    codes: np.ndarray
    position: int
    is_sum: bool = False


class Illegal(Exception):
    """A node asks for what the DPU cannot do."""


def to_position(x: Fixed, position: int) -> Fixed:
    """Adds half a step, shifts and saturates. Beyond the shifts that are made, the codes would not change any more."""
    shift = min(max(x.position - position, -8), 60)
    codes = x.codes << -shift if shift <= 0 else (x.codes + (1 << (shift - 1))) >> shift
    return Fixed(codes.clip(-128, 127), position)


def leaky(x: Fixed) -> Fixed:
    return Fixed(np.where(x.codes < 0, x.codes * 26, x.codes << 8), x.position + 8)


def relu6(x: Fixed) -> Fixed:
    """On a rounded result. The cap is a code, so it is 6 only at position 4. Beyond that, saturation comes first."""
    return Fixed(x.codes.clip(0, 96 if x.position <= 4 else 127), x.position)


def _shift(amount: int, name: str, lowest: int, highest: int) -> int:
    if not lowest <= amount <= highest:
        raise Illegal(f"has {name} = {amount}, outside {lowest} to {highest}")
    return amount


def _padded(codes: np.ndarray, pads: Ints, fill: int = 0) -> np.ndarray:
    starts, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    widths = [(0, 0)] * (codes.ndim - len(starts)) + list(zip(starts, ends, strict=True))
    return np.pad(codes, widths, constant_values=fill)


def _taps(codes: np.ndarray, kernel: Ints, strides: Ints, dilations: Ints = (1, 1)) -> Iterator[np.ndarray]:
    """For each place in the window, row by row: the input at that place of every window."""
    sides = zip(codes.shape[2:], kernel, dilations, strict=True)
    rows, columns = (size - (side - 1) * gap for size, side, gap in sides)
    for top in range(0, kernel[0] * dilations[0], dilations[0]):
        for left in range(0, kernel[1] * dilations[1], dilations[1]):
            yield codes[:, :, top : top + rows : strides[0], left : left + columns : strides[1]]


def _accumulated(sums: np.ndarray, x: Fixed, weight: Fixed, bias: Fixed | None, output: int | None) -> Fixed:
    position = x.position + weight.position
    if output is not None:
        _shift(position - output, "shift_cut", 0, 16)
    if bias is not None:
        aligned = bias.codes << _shift(position - bias.position, "shift_bias", 0, 16)
        sums = sums + aligned.reshape(-1, *[1] * (sums.ndim - 2))
    return Fixed(sums, position, is_sum=True)


def _conv(
    x: Fixed,
    weight: Fixed,
    bias: Fixed | None = None,
    *,
    output: int,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    group: int,
    pads: Ints = _NONE,
    auto_pad: bytes = b"VALID",
) -> Fixed:
    if auto_pad != b"VALID":
        raise Illegal(f"has auto_pad {auto_pad.decode()}")
    # The narrower type is quicker, and holds 2**17 products of two codes.
    dtype = "int32" if weight.codes[0].size < 1 << 17 else "int64"
    filters = weight.codes.astype(dtype).reshape(group, len(weight.codes) // group, -1)
    taps = list(_taps(_padded(x.codes.astype(dtype), pads), kernel_shape, strides, dilations))
    count, _, rows, columns = taps[0].shape
    sums = np.empty((count, len(weight.codes), rows, columns), "int64")
    for sample in range(count):
        patches = np.stack([tap[sample] for tap in taps], 1).reshape(group, -1, rows * columns)
        products = np.einsum("gok,gpk->gop", filters, np.ascontiguousarray(patches.swapaxes(1, 2)))
        sums[sample] = products.reshape(-1, rows, columns)
    return _accumulated(sums, x, weight, bias, output)


def _gemm(x: Fixed, weight: Fixed, bias: Fixed | None = None, *, output: int | None, transB: int = 0) -> Fixed:
    if transB != 1 or x.codes.ndim != 2:
        raise Illegal("needs transB = 1 and an input of two dimensions")
    return _accumulated(x.codes @ weight.codes.T, x, weight, bias, output)


def _add(a: Fixed, b: Fixed, *, output: int) -> Fixed:
    """As VART does it: at the coarser position with two more bits, and the rest floored."""
    coarse = min(a.position, b.position)
    _shift(coarse - output, "shift_write", -15, 15)
    parts = [(x.codes << 2) >> _shift(x.position - coarse, "shift_read", 0, 15) for x in (a, b)]
    return Fixed(parts[0] + parts[1], coarse + 2)


def _unmoved(codes: np.ndarray, output: int, *inputs: Fixed) -> Fixed:
    if any(x.position != output for x in inputs):
        raise Illegal("cannot change a position")
    return Fixed(codes, output)


def _relu(x: Fixed, *, output: int) -> Fixed:
    """Rounding keeps zero and the order, so a ReLU after it gives what the DPU's gives before it."""
    return _unmoved(np.maximum(x.codes, 0), output, x)


def _pad(x: Fixed, *, output: int, pads: Ints) -> Fixed:
    return _unmoved(_padded(x.codes, pads), output, x)


def _concat(*parts: Fixed, output: int, axis: int) -> Fixed:
    return _unmoved(np.concatenate([part.codes for part in parts], axis), output, *parts)


def _max_pool(
    x: Fixed,
    *,
    output: int,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints = _NONE,
    dilations: Ints = (1, 1),
    ceil_mode: int = 0,
    auto_pad: bytes = b"VALID",
) -> Fixed:
    if ceil_mode or max(dilations) > 1 or auto_pad != b"VALID":
        raise Illegal("has a ceil_mode, a dilation or an auto_pad")
    return _unmoved(functools.reduce(np.maximum, _taps(_padded(x.codes, pads, -128), kernel_shape, strides)), output, x)


def reciprocal(height: int, width: int) -> Fraction:
    """What an average pool multiplies its sums by."""
    listed = {3: "7/64", 5: "10/256", 6: "7/256", 7: "21/1024", 14: "21/4096"}
    if height == width and height in listed:
        return Fraction(listed[height])
    area, best, denominator = height * width, Fraction(0), 1
    while denominator < 128 * area:
        candidate = Fraction((2 * denominator + area) // (2 * area), denominator)
        if abs(candidate * area - 1) < abs(best * area - 1):
            best = candidate
        denominator *= 2
    return best


def _average_pool(
    x: Fixed, *, output: int, kernel_shape: Ints, strides: Ints = (1, 1), pads: Ints = _NONE, count_include_pad: int = 0
) -> Fixed:
    if any(pads) and not count_include_pad:
        raise Illegal("has a padding that does not count")
    factor = reciprocal(*kernel_shape)
    sums = functools.reduce(np.add, _taps(_padded(x.codes, pads), kernel_shape, strides))
    return Fixed(sums * factor.numerator, x.position + factor.denominator.bit_length() - 1)


def _global_average_pool(x: Fixed, *, output: int) -> Fixed:
    return _average_pool(x, output=output, kernel_shape=x.codes.shape[2:])


OPERATORS: dict[str, Callable[..., Fixed]] = {"Add": _add, "Concat": _concat, "Conv": _conv, "Gemm": _gemm, "Pad": _pad}
OPERATORS |= {"Relu": _relu, "MaxPool": _max_pool, "AveragePool": _average_pool}
OPERATORS["GlobalAveragePool"] = _global_average_pool
