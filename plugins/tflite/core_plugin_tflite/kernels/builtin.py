"""The reference kernels. TFLite Micro runs them, and LiteRT runs their equals where XNNPACK has none."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from core_plugin_tflite.formats import Int8, Operand, float32
from core_plugin_tflite.kernels import fixed_point as fixed

_ADD_SHIFT = 20
Axis = tuple[Tensor, Tensor, Tensor]  # for each output: the input before it, the one after, and the latter's weight


def add(a: Operand, b: Operand, output: Int8) -> Tensor:
    common = 2 * max(a.form.scale, b.form.scale)
    first, second = (fixed.rescaled(x.steps << _ADD_SHIFT, x.form.scale / common) for x in (a, b))
    return fixed.rescaled(first + second, common / (2**_ADD_SHIFT * output.scale))


def quantize(x: Operand, output: Int8) -> Tensor:
    return fixed.rescaled(x.steps, x.form.scale / output.scale)


def relu(x: Operand, output: Int8) -> Tensor:
    return fixed.rescaled(x.steps, float32(x.form.scale / output.scale)).clamp(min=0)


def leaky_relu(x: Operand, slope: float, output: Int8) -> Tensor:
    negative = float32(float32(x.form.scale * float32(slope)) / output.scale)
    return torch.where(x.steps >= 0, relu(x, output), fixed.rescaled(x.steps, negative))


def hardswish(x: Operand, output: Int8) -> Tensor:
    """In int16, with the input in the upper bits."""

    def multiplier(scale: float) -> tuple[int, int]:
        mantissa, exponent = fixed.multiplier(float32(x.form.scale / 128 / scale))
        return min((int(mantissa) + 2**15) >> 16, 2**15 - 1), int(exponent)

    fine, (mantissa, exponent) = x.steps << 7, multiplier(3 / 2**15)
    gate = fixed.times(fixed.shifted_left(fine, max(exponent - 1, 0), 15), mantissa, 15)
    gate = fixed.shifted_left(gate, 1, 15) if exponent > 0 else fixed.shifted_right(gate, -exponent)
    mantissa, exponent = multiplier(output.scale)
    product = ((gate + 2**15) >> 1) * fixed.times(fine, mantissa, 15)
    return fixed.shifted_right(product.div(2**15, rounding_mode="trunc"), max(-exponent, 0))


def sigmoid(x: Operand) -> Tensor:
    """In steps of 1/256."""
    fine, is_far = _in_fixed_point(x.steps, x.form.scale, 4)
    above = fixed.shifted_left(fixed.two_over_one_plus(fixed.exp_of_negative(-fine.abs(), 4)), 1)
    result = torch.where(fine == 0, 2**30, torch.where(fine > 0, above, fixed.ONE - above))
    return torch.where(is_far, (x.steps > 0) * 255, fixed.shifted_right(result, 23))


def tanh(x: Operand) -> Tensor:
    """In steps of 1/128."""
    fine, is_far = _in_fixed_point(x.steps, x.form.scale, 4)
    size = fixed.shifted_left(fixed.two_over_one_plus(fixed.exp_of_negative(-fine.abs(), 5)) - 2**29, 2)
    return torch.where(is_far, x.steps.sign() * 128, fixed.shifted_right(size * fine.sign(), 24))


def softmax(x: Operand, dim: int) -> Tensor:
    """In steps of 1/256."""
    below = x.steps - x.steps.amax(dim, keepdim=True)
    fine, is_far = _in_fixed_point(below, min(x.form.scale, fixed.ONE / 2**26), 5, slack=1)
    powers = fixed.exp_of_negative(fine, 5) * ~is_far
    total = fixed.shifted_right(powers, 12).sum(dim, keepdim=True)  # in Q12
    length = torch.frexp(total.double()).exponent.long()
    reciprocal = fixed.shifted_left(fixed.two_over_one_plus((total << (32 - length)) - 2**31), 1)
    return fixed.shifted_right(fixed.times(powers, reciprocal), length + 3)


def _in_fixed_point(steps: Tensor, scale: float, integer_bits: int, slack: int = 0) -> tuple[Tensor, Tensor]:
    """With a mask of the values that are too large for that, and are left as 0."""
    mantissa, exponent = fixed.multiplier(scale * 2 ** (31 - integer_bits))
    radius = math.floor((2**integer_bits - 1) * 2.0 ** (31 - integer_bits - int(exponent)))
    is_far = steps.abs() >= radius + slack
    return fixed.scaled(steps * ~is_far, mantissa, exponent), is_far


def mean(x: Operand, dims: Sequence[int], output: Int8) -> Tensor:
    """It keeps the dimensions. The division by the count is part of the multiplier."""
    count = math.prod(x.steps.shape[dim] for dim in dims)
    mantissa, exponent = fixed.multiplier(x.form.scale / output.scale)
    shift = min(count.bit_length() - 1, 31 + int(exponent))
    return fixed.scaled(x.steps.sum(tuple(dims), keepdim=True), (mantissa << shift) // count, exponent - shift)


def average(sums: Tensor, counts: Tensor, zero_point: int) -> Tensor:
    """On the input's grid. It averages the codes, so ties go away from the code 0."""
    codes = sums + zero_point * counts
    return codes.sign() * ((codes.abs() + counts // 2) // counts) - zero_point


def bilinear(x: Operand, size: Sequence[int], align_corners: bool) -> Tensor:
    """On the input's grid. Places are in 1024ths of a pixel."""

    def axis(before: int, after: int) -> Axis:
        ends = int(align_corners and after > 1)
        step = (1024 * (before - ends) + (after - ends) // 2) // (after - ends)
        places = torch.arange(after, device=x.steps.device) * step + (0 if align_corners else step // 2 - 512)
        low = (places >> 10).clamp(0, before - 1)
        return low, ((places + 1023) >> 10).clamp(0, before - 1), places - 1024 * low

    codes = interpolated(x.steps + x.form.zero_point, [*map(axis, x.steps.shape[-2:], size)], 1024)
    return fixed.shifted_right(codes, 20) - x.form.zero_point


def interpolated(x: Tensor, axes: Sequence[Axis], one: int) -> Tensor:
    """Exactly, along the last two dimensions. The result is `one ** 2` times too large."""
    for low, high, weight in axes:
        x = x.mT
        x = x[..., low] * (one - weight) + x[..., high] * weight
    return x
