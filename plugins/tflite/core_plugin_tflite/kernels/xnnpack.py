"""XNNPACK's kernels on x86-64, which LiteRT's default interpreter runs. Most rescale in float32."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from core_plugin_tflite.formats import Int8, Operand, float32
from core_plugin_tflite.kernels import builtin


def rescaled(x: Tensor, input_scale: Tensor | float, other_scale: Tensor | float, output: Int8) -> Tensor:
    product = torch.as_tensor(input_scale, device=x.device) * torch.as_tensor(other_scale, device=x.device)
    return (x.float() * (product.double() / output.scale).float()).round()


def add(a: Operand, b: Operand, output: Int8) -> Tensor:
    ratios = [float32(x.form.scale / output.scale) for x in (a, b)]
    shift = 21 - math.frexp(max(ratios))[1]
    first, second = (x.steps * round(ratio * 2**shift) for x, ratio in zip((a, b), ratios, strict=True))
    return (first + second + (1 << (shift - 1))) >> shift  # type: ignore[no-any-return]


def linear(x: Tensor, ratio: float) -> Tensor:
    """With a multiplier in 256ths, as for another grid or a leaky ReLU."""
    return (x * round(256 * ratio) + 128) >> 8


def table(x: Operand, function: Callable[[Tensor], Tensor], output: Int8) -> Tensor:
    real = function((x.steps.float() * x.form.scale).double()).float()
    return (real * float32(1 / output.scale) + output.zero_point).round() - output.zero_point


def mean(x: Operand, dims: Sequence[int], output: Int8) -> Tensor:
    """It scales the sum of the codes, and then adds both zero points in float32."""
    count = math.prod(x.steps.shape[dim] for dim in dims)
    ratio = float32(float32(x.form.scale / output.scale) * float32(1 / count))
    offset = float32(output.zero_point - float32(count * x.form.zero_point * ratio))
    codes = (x.steps + x.form.zero_point).sum(tuple(dims), keepdim=True)
    return (codes.float() * ratio + offset).round() - output.zero_point


def bilinear(x: Operand, size: Sequence[int], align_corners: bool) -> Tensor:
    """On the input's grid. Weights are in 2048ths."""

    def axis(before: int, after: int) -> builtin.Axis:
        ends = int(align_corners and after > 1)
        step = float32((before - ends) / (after - ends))
        places = torch.arange(after, device=x.steps.device, dtype=torch.float32) * step
        places = places if align_corners else (places + float32(step / 2 - 0.5)).clamp(0, before - 1)
        low = places.long()
        return low, (low + 1).clamp(max=before - 1), ((places - low) * 2048).round().long()

    return (builtin.interpolated(x.steps, [*map(axis, x.steps.shape[-2:], size)], 2048) + 2**21) >> 22
