"""Fake quantization as one autograd node each, in plain torch operators, for any device and for `torch.compile`.

For backward, each value leaves a residual of 16 bits, in units of 1 / `UNIT` steps. Inside the range it is the rounding
error, at most one step. Above and below the range, `CLIPPED` steps are added or taken away.
"""

from typing import Any

import torch
from torch import Tensor, nn

from core._torch import has_storage
from core.kernels.rounding import Mode, rounded

UNIT = 4096.0
CLIPPED = 4.0
BORDER = UNIT * CLIPPED / 2  # between the residuals inside the range and those outside it


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of type `dtype` are quantized: float32 at least."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_readable(x: Tensor) -> bool:
    """Whether its values are float32 at its address. Batched gradients and autograd's zeros have no address."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu and not x.is_neg()
    return is_plain and bool(has_storage(x)) and x.data_ptr() != 0


def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: float, high: float, mode: Mode, clips: bool, relu: bool
) -> Tensor:
    # Moving the bounds, not the values, keeps a large zero point from costing precision.
    offset: Any = 0.0 if zero_point is None else zero_point.detach().to(x.dtype)
    bounds = float(low) - offset, float(high) - offset
    if torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad):
        keeps = clips or scale.requires_grad
        result: Tensor = _FakeQuantize.apply(x, scale, *bounds, mode, clips, relu, keeps)
        return result
    return _scaled(_clamped(rounded(_in_steps(x, scale, relu), mode), *bounds), scale)


def fake_binarize(x: Tensor, scale: Tensor, clip_gradient: bool) -> Tensor:
    result: Tensor = _FakeBinarize.apply(x, scale, clip_gradient)
    return result


def _in_steps(x: Tensor, scale: Tensor, relu: bool) -> Tensor:
    return (x / scale).relu_() if relu else x / scale


def _clamped(steps: Tensor, low: Any, high: Any) -> Tensor:
    # `clamp` is not vectorized for bounds that are tensors.
    return steps.clamp_min(low).clamp_max_(high) if isinstance(low, Tensor) else steps.clamp(low, high)


def _scaled(steps: Tensor, scale: Tensor) -> Tensor:
    # Integer hardware has no negative zero, and adding 0.0 removes it.
    return steps.mul_(scale).add_(0.0)


def _above(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    """`grad` where `x` is above the threshold, else 0. It is several times quicker than `where`."""
    result: Tensor = torch.ops.aten.threshold_backward(grad, x, threshold)
    return result


def quantize_backward(
    grad: Tensor, residual: Tensor, low: Any, high: Any, scale_shape: Any
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the values inside the range and, if there is a `scale_shape`, that of the scale."""
    steps = residual.to(grad.dtype)
    inside = torch.ops.aten.hardtanh_backward(grad, steps, -BORDER, BORDER)
    if scale_shape is None:
        return inside, None
    total = (inside * steps).sum_to_size(scale_shape) / UNIT
    total = total + _above(grad, steps, BORDER).sum_to_size(scale_shape) * high
    if isinstance(low, Tensor) or low:
        total = total + _above(grad, -steps, BORDER).sum_to_size(scale_shape) * low
    return inside, total


def binarize_backward(grad: Tensor, residual: Tensor, scale_shape: Any | None) -> tuple[Tensor, Tensor | None]:
    """The same for a sign, whose residual is the sign, times `CLIPPED` steps outside the range."""
    steps = residual.to(grad.dtype)
    inside = torch.ops.aten.hardtanh_backward(grad, steps, -BORDER, BORDER)
    return inside, None if scale_shape is None else (grad * steps.sign()).sum_to_size(scale_shape)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, low: Any, high: Any, rounding: Mode, clips: bool, relu: bool, keeps: bool
    ) -> Tensor:
        ratio = _in_steps(x, scale, relu)
        whole = rounded(ratio, rounding)
        steps = _clamped(whole, low, high)
        if keeps:
            side = whole.sub_(steps).clamp_(-1, 1)
            if relu:  # what it cuts off counts as below the range, at a bound of 0
                side = side.add_(x.sign().clamp_(min=0)).sub_(1)
            error = ratio.sub_(steps).clamp_(-1, 1).mul_(-UNIT).add_(side, alpha=UNIT * CLIPPED)
            ctx.save_for_backward(error.nan_to_num_(-UNIT * CLIPPED).to(torch.int16))
        ctx.bounds, ctx.scale_shape, ctx.clips, ctx.keeps = (0.0 if relu else low, high), scale.shape, clips, keeps
        return _scaled(steps, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inside, grad_scale = grad, None
        if ctx.keeps:
            shape = ctx.scale_shape if ctx.needs_input_grad[1] else None
            low, high = ctx.bounds
            inside, grad_scale = quantize_backward(grad, ctx.saved_tensors[0], low, high, shape)
        return inside if ctx.clips else grad, grad_scale, None, None, None, None, None, None


class _FakeBinarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, clips: bool) -> Tensor:
        sign = torch.sign(torch.sign(x).add_(0.5))
        ctx.scale_shape, ctx.clips, ctx.keeps = scale.shape, clips, clips or ctx.needs_input_grad[1]
        if ctx.keeps:
            ctx.save_for_backward((sign * torch.where(x.abs() <= scale, UNIT, UNIT * CLIPPED)).to(torch.int16))
        return torch.where(x.isnan(), x, sign * scale)  # a diverged network must not look healthy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inside, grad_scale = grad, None
        if ctx.keeps:
            shape = ctx.scale_shape if ctx.needs_input_grad[1] else None
            inside, grad_scale = binarize_backward(grad, ctx.saved_tensors[0], shape)
        return inside if ctx.clips else grad, grad_scale, None
