"""A tensor as the loops see it: memory in which the channel changes every `inner` values."""

import torch
from torch import Tensor


def dense(x: Tensor) -> Tensor:
    """`x` itself if its values fill one block of memory, in any order of the dimensions, or else a copy."""
    if x.is_contiguous():
        return x
    filled = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != filled:
            return x.contiguous()
        filled *= size
    return x


def laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    if x.stride() == model.stride():
        return x
    return torch.empty_like(model, dtype=x.dtype).copy_(x)


def inner_of(x: Tensor, axis: int, channels: int) -> int:
    return x.numel() if channels == 1 else x.stride(axis)


def axis_of(scale: Tensor) -> int:
    """The dimension, counted from the end, along which the scales lie."""
    return 0 if scale.numel() == 1 else scale.shape.index(scale.numel()) - scale.dim()


def takes(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> bool:
    """Whether there is one scale, or one for each index of one dimension."""
    if scale.dim() > x.dim() or not scale.numel() or (zero_point is not None and zero_point.shape != scale.shape):
        return False
    return scale.numel() == 1 or (scale.numel() in scale.shape and x.shape[axis_of(scale)] == scale.numel())
