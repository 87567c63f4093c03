"""Fake quantization with a scale for each group of neighbours, or for each row. The gradient passes everywhere."""

from typing import Any

import torch
from torch import Tensor

from core.kernels.native import loops, scratch
from core.kernels.native.threads import spread
from core.kernels.rounding import Mode


def quantize_groups(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: float, high: float, mode: Mode, size: int
) -> Tensor:
    """The scales have the shape of `x`, or 1 as their last size."""
    scales = scale.detach()[..., ::size].contiguous()
    zeros = torch.zeros_like(scales) if zero_point is None else zero_point.detach()[..., ::size].contiguous()
    result: Tensor = _Groups.apply(x.contiguous(), scales, zeros, float(low), float(high), mode, size)
    return result


class _Groups(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scales: Tensor, zeros: Tensor, low: float, high: float, mode: Mode, size: int
    ) -> Tensor:
        y = scratch.empty_like(x, x.dtype) if ctx.needs_input_grad[0] else torch.empty_like(x)
        addresses = (each.data_ptr() for each in (x, y, scales, zeros))
        spread(loops.group_loop(mode), x.numel(), *addresses, x.shape[-1], size, low, high)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * 6
