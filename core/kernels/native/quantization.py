"""Fake quantization in one pass each way.

For the usual quantizers the scale is worked out in the loops too. In a small network, the dozen torch calls that this
saves cost more than the values do.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.kernels import portable
from core.kernels.native import loops, scratch
from core.kernels.native.layout import axis_of, dense, inner_of, laid_out_like
from core.kernels.native.statistics import extremes_of
from core.kernels.native.threads import GRAIN, spread
from core.kernels.rounding import Mode


class _Job(NamedTuple):
    """`slopes` are those of the scales in the tensor that gets their gradient."""

    axis: int
    scales: np.ndarray
    slopes: np.ndarray
    zero_points: np.ndarray
    low: float
    high: float
    mode: Mode
    clips: bool
    relu: bool


def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: float, high: float, mode: Mode, clips: bool, relu: bool
) -> Tensor:
    ones, zeros = _ones_and_zeros(scale.numel())
    zero_points = zeros if zero_point is None else _array(zero_point)
    job = _Job(axis_of(scale), _array(scale), ones, zero_points, float(low), float(high), mode, clips, relu)
    return _run(x, scale, job)


def fake_binarize(x: Tensor, scale: Tensor, clips: bool) -> Tensor:
    return fake_quantize(x, scale, None, -1, 1, "binary", clips, False)


def quantize_learned(x: Tensor, fitted: Tensor, growth: Tensor, of_zeros: float, form: Any, relu: bool) -> Tensor:
    """With `final_scale(fitted, ..., growth)` on a symmetric `Format`. Both have one entry for each channel."""
    channels = form.channels or 1
    fitted, values = fitted.contiguous(), growth.contiguous()
    scales, slopes = loops.learned_scales(fitted.data_ptr(), values.data_ptr(), channels, of_zeros, form.power_of_two)
    low, high, zeros = float(form.min_code), float(form.max_code), _ones_and_zeros(channels)[1]
    return _run(x, growth, _Job(form.axis, scales, slopes, zeros, low, high, form.rounding, True, relu))


def quantize_by_abs_max(x: Tensor, of_zeros: float, form: Any) -> Tensor:
    """With the scale that `AbsMax` fits to a symmetric `Format`. The gradient passes everywhere."""
    channels, low, high, count = form.channels or 1, float(form.min_code), float(form.max_code), x.numel()
    ones, zeros = _ones_and_zeros(channels)
    if count < GRAIN and x.is_contiguous():  # a clone has the gradient that is wanted, and runs no Python for it
        y, source, inner = x.clone(), x.data_ptr(), inner_of(x, form.axis, channels)
        found = loops.extremes(0, count, source, inner, channels)
        scales = loops.abs_max_scales(found, high, of_zeros, form.power_of_two)
        loop = loops.forward_loop(form.rounding, False)
        loop(0, count, source, y.data_ptr(), 0, inner, scales, zeros, low, high, False)
        return y
    x = dense(x)
    found = extremes_of(x, inner_of(x, form.axis, channels), channels)
    scales = loops.abs_max_scales(found, high, of_zeros, form.power_of_two)
    return _run(x, None, _Job(form.axis, scales, ones, zeros, low, high, form.rounding, False, False))


def _run(x: Tensor, learner: Tensor | None, job: _Job) -> Tensor:
    x, learns = dense(x), learner is not None and learner.requires_grad
    if torch.is_grad_enabled() and (learns or x.requires_grad):
        return _apply(x, learner if learns else None, job)
    return _forward(x, torch.empty_like(x), None, job)


def _forward(x: Tensor, y: Tensor, residual: Tensor | None, job: _Job) -> Tensor:
    axis, scales, _, zero_points, low, high, mode, _, relu = job
    left = 0 if residual is None else residual.data_ptr()
    loop, inner = loops.forward_loop(mode, residual is not None), inner_of(x, axis, len(scales))
    spread(loop, x.numel(), x.data_ptr(), y.data_ptr(), left, inner, scales, zero_points, low, high, relu)
    return y


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, learner: Tensor | None, job: _Job) -> Tensor:
        residual = scratch.empty_like(x, torch.int16) if job.clips or learner is not None else None
        ctx.save_for_backward(residual)
        ctx.notes = job, None if learner is None else learner.shape
        return _forward(x, torch.empty_like(x) if job.clips else scratch.empty_like(x, x.dtype), residual, job)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (residual,), (job, shape) = ctx.saved_tensors, ctx.notes
        if residual is None:
            return grad, None, None
        # Only torch's operators can be differentiated again, or take a gradient that has no memory of its own.
        is_plain = not torch.is_grad_enabled() and portable.is_readable(grad)
        inside, totals = (_backward if is_plain else _portable_backward)(grad, dense(residual), job)
        grad_scale = None if shape is None else totals if len(shape) == totals.dim() == 1 else totals.view(shape)
        return inside if job.clips else grad, grad_scale, None


# Without `Function.apply`'s preparations for functorch, under which nothing here runs.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Quantize).apply


def _backward(grad: Tensor, residual: Tensor, job: _Job) -> tuple[Tensor, Tensor]:
    axis, scales, slopes, zero_points, low, high, mode, _, relu = job
    is_uniform = not any(grad.stride())
    grad = grad if is_uniform else laid_out_like(grad, residual)
    inside = torch.empty_like(residual, dtype=torch.float32)
    tensors = grad.data_ptr(), residual.data_ptr(), inside.data_ptr(), inner_of(residual, axis, len(scales))
    options = slopes, zero_points, low, high, relu, mode == "binary"
    totals, *others = spread(loops.backward_loop(is_uniform), grad.numel(), *tensors, *options)
    return inside, torch.from_numpy(sum(others, totals))


def _portable_backward(grad: Tensor, residual: Tensor, job: _Job) -> tuple[Tensor, Any]:
    shape = () if len(job.scales) == 1 else (-1, *[1] * (grad.dim() - 1 - job.axis % grad.dim()))
    zero_points = torch.tensor(job.zero_points).view(shape)
    low, high = 0.0 if job.relu else job.low - zero_points, job.high - zero_points
    totals: Any
    if job.mode == "binary":
        inside, totals = portable.binarize_backward(grad, residual, zero_points.shape)
    else:
        inside, totals = portable.quantize_backward(grad, residual, low, high, zero_points.shape)
    return inside, totals.view(-1) * torch.tensor(job.slopes, dtype=torch.float32)


def _array(x: Tensor) -> np.ndarray:
    return x.numpy(force=True).flatten()


@functools.lru_cache(256)
def _ones_and_zeros(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and zero points that change nothing."""
    return np.ones(count), np.zeros(count, np.float32)
