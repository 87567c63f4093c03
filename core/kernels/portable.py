"""Fake quantization as one autograd node each, in plain torch operators, for any device."""

from typing import Any

import torch
from torch import Tensor

from core.kernels.rounding import ROUNDING


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of type `dtype` are quantized: float32 at least."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, rounding: str, clip_gradient: bool
) -> Tensor:
    """`(clamp(round(x / scale) + zero_point, low, high) - zero_point) * scale`.

    The gradient passes straight through the rounding, and through the clamp too unless `clip_gradient`. The scale's
    gradient is that of learned step size quantization: the rounding error inside the range, the bound outside it.
    """
    # Moving the bounds, not the values, keeps a large zero point from costing precision.
    offset: Any = 0.0 if zero_point is None else zero_point.to(x.dtype)
    bounds = float(low) - offset, float(high) - offset
    if torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad):
        result: Tensor = _FakeQuantize.apply(x, scale, *bounds, rounding, clip_gradient)
        return result
    steps = ROUNDING[rounding](x / scale)
    # `clamp_` is not vectorized for bounds that are tensors.
    return _scaled(
        steps.clamp_(*bounds) if zero_point is None else steps.clamp_min_(bounds[0]).clamp_max_(bounds[1]), scale
    )


def fake_binarize(x: Tensor, scale: Tensor, clip_gradient: bool) -> Tensor:
    """`scale` where `x >= 0`, else `-scale`. With `clip_gradient`, the gradient stops beyond `|x| = scale`."""
    result: Tensor = _FakeBinarize.apply(x, scale, clip_gradient)
    return result


def _scaled(steps: Tensor, scale: Tensor) -> Tensor:
    # Integer hardware has no negative zero, and adding 0.0 removes it.
    return steps.mul_(scale).add_(0.0)


class _StraightThrough(torch.autograd.Function):
    """The shared backward. Forward saves where the gradient passes and the output's slope in the scale."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope = ctx.saved_tensors
        grad_x = grad_scale = None
        if ctx.needs_input_grad[0]:
            grad_x = grad if inside is None else torch.where(inside, grad, 0.0)
        if ctx.needs_input_grad[1]:
            grad_scale = (grad * slope).sum_to_size(ctx.scale_shape)
        return grad_x, grad_scale, *[None] * (len(ctx.needs_input_grad) - 2)


class _FakeQuantize(_StraightThrough):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, low: Any, high: Any, rounding: str, clip_gradient: bool) -> Tensor:
        ratio = x / scale
        rounded = ROUNDING[rounding](ratio)
        steps = rounded.clamp(low, high)
        inside = steps == rounded if clip_gradient or ctx.needs_input_grad[1] else None
        slope = None
        if inside is not None and ctx.needs_input_grad[1]:
            slope = torch.where(inside, steps - ratio, steps)
        ctx.save_for_backward(inside if clip_gradient else None, slope)
        ctx.scale_shape = scale.shape
        return _scaled(steps, scale)


class _FakeBinarize(_StraightThrough):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, clip_gradient: bool) -> Tensor:
        sign = torch.sign(torch.sign(x).add_(0.5))
        sign = torch.where(x.isnan(), x, sign)  # a diverged network must not look healthy
        ctx.save_for_backward(x.abs() <= scale if clip_gradient else None, sign if ctx.needs_input_grad[1] else None)
        ctx.scale_shape = scale.shape
        return sign * scale
