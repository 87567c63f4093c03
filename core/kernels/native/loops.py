# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""The loops that numba compiles. They are all in this file, since its cache notices a change only in a function's own.

A tensor comes as its address, which is far quicker than an array. Each loop does the values from `start` to `stop` of
memory in which the channel changes every `inner` values. The arithmetic is that of `portable.py`, bit for bit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import carray, types  # type: ignore[attr-defined]
from numba.extending import intrinsic

from core.kernels.portable import BORDER, CLIPPED, UNIT
from core.kernels.rounding import ROUNDING, Mode
from core.kernels.scales import MAX_OCTAVES, MIN_SCALE, OCTAVES_PER_UNIT

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set")

f32 = np.float32
MODES = (*ROUNDING, "binary")
_HALF_EVEN, _HALF_UP, _HALF_AWAY, _FLOOR, _CEIL, _TO_ZERO, _BINARY = map(
    MODES.index, ("half_even", "half_up", "half_away", "floor", "ceil", "to_zero", "binary")
)
_BLOCK = 4096  # float32 sums stay accurate over this many values
_ANY_ORDER = {"reassoc", "nsz"}  # lets a sum be vectorized, and assumes nothing about NaN


def _compiled(function: Callable[..., Any], variant: str = "", **options: Any) -> Any:
    """Each variant has cache files of its own. Processes that add variants to one index at once can mix them up."""
    function.__qualname__ = function.__name__ + variant
    compiler = functools.partial(numba.njit, nogil=True, error_model="numpy", **options)
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # there is no folder to write to
        return compiler()(function)


_inlined = numba.njit(forceinline=True, error_model="numpy")


def _to_pointer(typing_context, address):
    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


_pointer: Any = intrinsic(_to_pointer)


@_inlined
def _floats(address, start, count):
    return carray(_pointer(address + 4 * start), count, np.float32)


@_inlined
def _shorts(address, start, count):
    return carray(_pointer(address + 2 * start), count, np.int16)


@_inlined
def _run(start, stop, channels, inner):
    """The channel at `start`, and how many values follow that share it or, if `inner` is 1, that each take the next."""
    channel = start // inner % channels
    return channel, min(channels - channel if inner == 1 else inner - start % inner, stop - start, _BLOCK)


@_inlined
def _within(x, low, high):
    x = low if x < low else x
    return high if x > high else x


@_inlined
def _half_up(x):
    below = np.floor(x)
    return below + (f32(1) if x - below >= f32(0.5) else f32(0))


@_inlined
def _rounded(x, mode):
    if mode == _HALF_EVEN:
        return np.rint(x)
    if mode == _HALF_UP:
        return _half_up(x)
    if mode == _HALF_AWAY:
        return np.copysign(_half_up(abs(x)), x)
    if mode == _FLOOR:
        return np.floor(x)
    return np.ceil(x) if mode == _CEIL else np.trunc(x)


@_inlined
def _tapered(x, mode, precision, finest):
    """For a minifloat, whose step is `precision` times the power of two below `x`. With 0, for integers."""
    if precision == 0:
        return _rounded(x, mode)
    binade = np.int32(f32(x).view(np.int32) & 0x7F800000).view(np.float32)
    step = _within(binade * precision, finest, f32(1))
    return _rounded(x / step, mode) * step


def _constants(mode: Mode) -> tuple[str, tuple[Any, ...]]:
    """A name for a loop's variant, and the last arguments of `_quantized`."""
    if isinstance(mode, str):
        return mode, (MODES.index(mode), f32(0), f32(1))
    name, mantissa_bits, finest = mode
    label = f"{name}_{mantissa_bits}_{-math.log2(finest):.0f}"
    return label, (MODES.index(name), f32(2.0**-mantissa_bits), f32(finest))


@_inlined
def _quantized(x, scale, low, high, cut, mode, precision, finest):
    """The value and its residual. `cut` is 0 for a ReLU, or else NaN, which nothing is below."""
    if mode == _BINARY:
        sign = f32(-1) if x < 0 else f32(1)
        return x if x != x else sign * scale, sign * (f32(UNIT) if abs(x) <= scale else f32(UNIT * CLIPPED))
    ratio = (f32(0) if x <= cut else x) / scale
    rounded = _tapered(ratio, mode, precision, finest)
    steps = _within(rounded, low, high)
    error = (steps - ratio) * f32(UNIT)
    error = error if (steps == rounded) & (not x <= cut) else f32(-UNIT * CLIPPED)
    return steps * scale + f32(0), f32(UNIT * CLIPPED) if rounded > high else error


@functools.cache
def forward_loop(rounding: Mode, keeps: bool) -> Any:
    """For one mode. With `keeps`, it writes the residuals."""
    name, (mode, precision, finest) = _constants(rounding)

    def forward(start, stop, source, target, residual, inner, scales, zero_points, low, high, relu):
        low, high, cut = f32(low), f32(high), f32(0 if relu else np.nan)
        while start < stop:
            channel, count = _run(start, stop, len(scales), inner)
            x, y, left = _floats(source, start, count), _floats(target, start, count), _shorts(residual, start, count)
            if inner == 1:
                each, zeros = scales[channel:], zero_points[channel:]
                for i in range(count):
                    y[i], error = _quantized(
                        x[i], each[i], low - zeros[i], high - zeros[i], cut, mode, precision, finest
                    )
                    if keeps:
                        left[i] = np.int32(error)
            else:
                scale, zero = scales[channel], zero_points[channel]
                for i in range(count):
                    y[i], error = _quantized(x[i], scale, low - zero, high - zero, cut, mode, precision, finest)
                    if keeps:
                        left[i] = np.int32(error)
            start += count

    return _compiled(forward, f"_{name}_{keeps}")


@functools.cache
def group_loop(rounding: Mode) -> Any:
    """For rows of `width` values, in which the scale changes every `size`. It does the rows that begin in its part."""
    name, (mode, precision, finest) = _constants(rounding)

    def groups(start, stop, source, target, scales, zero_points, width, size, low, high):
        low, high, cut, per_row = f32(low), f32(high), f32(np.nan), -(-width // size)
        for row in range(-(-start // width), -(-stop // width)):
            each, zeros = _floats(scales, row * per_row, per_row), _floats(zero_points, row * per_row, per_row)
            for group in range(per_row):
                first, count = row * width + group * size, min(size, width - group * size)
                x, y = _floats(source, first, count), _floats(target, first, count)
                scale, zero = each[group], zeros[group]
                for i in range(count):
                    y[i] = _quantized(x[i], scale, low - zero, high - zero, cut, mode, precision, finest)[0]

    return _compiled(groups, f"_{name}")


@_inlined
def _gradients(grad, residual, low, high, is_binary):
    """That of the value if it is inside the range, and the value's share in that of the scale."""
    steps = f32(residual)
    is_inside = abs(steps) < f32(BORDER)
    slope = steps * f32(1 / UNIT) if is_inside and not is_binary else high if steps > 0 else low
    return grad if is_inside else f32(0), grad * slope if is_inside or slope != 0 else f32(0)


@functools.cache
def backward_loop(is_uniform: bool) -> Any:
    """It returns each scale's gradient times its slope. With `is_uniform`, all values have one, as after `sum()`."""

    def backward(start, stop, source, residual, target, inner, slopes, zero_points, low, high, relu, is_binary):
        low, high, floor = f32(low), f32(high), f32(0 if relu else 1)
        totals, first = np.zeros(len(zero_points)), _floats(source, 0, 1)[0]
        while start < stop:
            channel, count = _run(start, stop, len(totals), inner)
            g, y, left = _floats(source, start, count), _floats(target, start, count), _shorts(residual, start, count)
            if inner == 1:
                each, zeros = totals[channel:], zero_points[channel:]
                for i in range(count):
                    bounds = (low - zeros[i]) * floor, high - zeros[i]
                    y[i], share = _gradients(first if is_uniform else g[i], left[i], *bounds, is_binary)
                    each[i] += share
            else:
                total, bounds = f32(0), ((low - zero_points[channel]) * floor, high - zero_points[channel])
                for i in range(count):
                    y[i], share = _gradients(first if is_uniform else g[i], left[i], *bounds, is_binary)
                    total += share
                totals[channel] += total
            start += count
        result = np.empty(len(totals), np.float32)
        for channel in range(len(totals)):
            result[channel] = totals[channel] * slopes[channel]
        return result

    return _compiled(backward, f"_{is_uniform}", fastmath=_ANY_ORDER)


@_inlined
def _ordered(bits):
    """Turns a float's bits into an integer of the same order, and back. Only an integer maximum is vectorized."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_compiled
def extremes(start, stop, source, inner, channels):
    """Each channel's smallest value, then each one's largest. A NaN is beyond one end or the other."""
    keys = np.empty((2, channels), np.int32)
    for channel in range(channels):
        keys[0, channel], keys[1, channel] = 0x7F800000, _ordered(np.int32(-0x800000))  # the infinities
    while start < stop:
        channel = start // inner % channels
        count = min(inner - start % inner, stop - start)
        bits, low, high = carray(_pointer(source + 4 * start), count, np.int32), keys[0, channel], keys[1, channel]
        for i in range(count):
            key = _ordered(bits[i])
            low, high = min(low, key), max(high, key)
        keys[0, channel], keys[1, channel] = low, high
        start += count
    for channel in range(channels):
        keys[0, channel], keys[1, channel] = _ordered(keys[0, channel]), _ordered(keys[1, channel])
    found = keys.view(np.float32)
    for channel in range(channels):
        if not (found[0, channel] == found[0, channel] and found[1, channel] == found[1, channel]):
            found[0, channel] = found[1, channel] = np.nan
    return found


@functools.partial(_compiled, fastmath=_ANY_ORDER)
def abs_sums(start, stop, source, inner, channels):
    totals = np.zeros(channels)
    while start < stop:
        count = min(inner - start % inner, stop - start)
        x, total = _floats(source, start, count), 0.0
        for i in range(count):
            total += abs(x[i])
        totals[start // inner % channels] += total
        start += count
    return totals


@_inlined
def _final_scale(fitted, of_zeros, power_of_two, octaves):
    scale = np.float64(max(fitted, f32(MIN_SCALE)) if fitted > 0 else f32(of_zeros))
    return f32(np.exp2(np.ceil(np.log2(scale) + octaves)) if power_of_two else scale * np.exp2(octaves))


@_compiled
def learned_scales(fitted, growth, channels, of_zeros, power_of_two):
    """The scales, and their slopes in `growth`."""
    scales, slopes = np.empty(channels, np.float32), np.empty(channels)
    for i in range(channels):
        octaves = _floats(growth, 0, channels)[i] * OCTAVES_PER_UNIT
        held = _within(octaves, -MAX_OCTAVES, MAX_OCTAVES)
        scales[i] = _final_scale(_floats(fitted, 0, channels)[i], of_zeros, power_of_two, held)
        slopes[i] = scales[i] * math.log(2) * OCTAVES_PER_UNIT if held == octaves else 0
    return scales, slopes


@_compiled
def abs_max_scales(found, max_code, of_zeros, power_of_two):
    """From what `extremes` found."""
    scales = np.empty(found.shape[1], np.float32)
    for i in range(len(scales)):
        scales[i] = _final_scale(max(-found[0, i], found[1, i]) / f32(max_code), of_zeros, power_of_two, 0.0)
    return scales


@functools.cache
def bisection_loop(name: str) -> Any:
    """The search of `quant/accumulators.py`, for the rows that begin in its part. It narrows `fitting` in place."""
    mode = MODES.index(name)

    def bisect(start, stop, source, width, bias, lower, fitting, limits, halvings):
        lowest, highest, low, high, reach, margin = limits
        for row in range(-(-start // width), -(-stop // width)):
            x, below = _floats(source, row * width, width), lower[row]
            for _ in range(halvings):
                a, b = f32(below).view(np.int32), f32(fitting[row]).view(np.int32)
                scale, positive, negative = np.int32(a + (b - a) // 2).view(np.float32), 0, 0
                for i in range(width):
                    code: Any = np.int32(_within(_rounded(x[i] / scale, mode), f32(lowest), f32(highest)))
                    positive, negative = positive + max(code, 0), negative + min(code, 0)
                offset = np.rint(np.float64(bias[row]) / scale * margin)
                most, least = high * positive + low * negative, low * positive + high * negative
                if most + max(offset, 0) < reach and least + min(offset, 0) >= -reach:
                    fitting[row] = scale
                else:
                    below = scale

    return _compiled(bisect, f"_{name}")


@_compiled
def signs(start, stop, source, target):
    x, y = _floats(source, start, stop - start), _floats(target, start, stop - start)
    for i in range(stop - start):
        y[i] = f32(-1) if x[i] < 0 else f32(1)


@_compiled
def times_signs(start, stop, factor, source, target):
    count = stop - start
    g, x, y = _floats(factor, start, count), _floats(source, start, count), _floats(target, start, count)
    for i in range(count):
        y[i] = -g[i] if x[i] < 0 else g[i]
