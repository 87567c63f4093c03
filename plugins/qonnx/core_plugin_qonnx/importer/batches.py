"""Finds where a step's result holds the batch, by running the step on two batches joined."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import CoreError, QuantTensor
from core_plugin_qonnx.importer.model import plain


class Batch(NamedTuple):
    """The dimension `axis` is `outer` blocks, each of which runs through the batch. `size` is the file's batch size."""

    axis: int
    outer: int
    size: int

    def join(self, a: Tensor, b: Tensor) -> Tensor:
        blocks = [torch.unflatten(x, self.axis, (self.outer, -1)) for x in (a, b)]
        return torch.cat(blocks, self.axis + 1).flatten(self.axis, self.axis + 1)

    def open_shape(self, shape: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
        """`target` with -1 where a reshape from `shape` most likely means the batch to go."""
        before = math.prod(shape[: self.axis]) * self.outer
        starts = [math.prod(target[:axis]) for axis in range(len(target))]
        own = [axis for axis, start in enumerate(starts) if start == before and target[axis] == self.size]
        axis = own[0] if own else max((axis for axis, start in enumerate(starts) if start <= before), default=0)
        if not own and before == 1:
            axis = 0
        elif not own and axis == len(target) - 1 and starts[axis] == before:  # the last one holds features
            axis -= 1
        return tuple(-1 if each == axis else size for each, size in enumerate(target))


def follow(
    step: Callable[[Sequence[Any]], Any], samples: Sequence[Any], batches: Sequence[Batch | None], result: Tensor
) -> Batch | None:
    """The batch of `result`, which the step gave for `samples`. None if the step mixes samples, or takes no more."""
    others, joined = list(samples), list(samples)
    for place, (x, batch) in enumerate(zip(samples, batches, strict=True)):
        if batch is not None:
            other = _noise_like(plain(x))
            others[place], joined[place] = _like(x, other), _like(x, batch.join(plain(x), other))
    try:
        second, both = plain(step(others)), plain(step(joined))
    except (RuntimeError, ValueError, IndexError, CoreError):
        return None
    axes = [axis for axis in range(result.dim()) if both.shape[axis : axis + 1] != result.shape[axis : axis + 1]]
    if len(axes) != 1 or both.numel() != 2 * result.numel():
        return None
    size, length = next(batch.size for batch in batches if batch is not None), result.shape[axes[0]]
    tolerance = 1e-4 * float(both.nan_to_num(0.0, 0.0, 0.0).abs().max())
    for batch in (Batch(axes[0], outer, size) for outer in range(1, length + 1) if length % outer == 0):
        if torch.allclose(both, batch.join(result, second), rtol=0, atol=tolerance, equal_nan=True):
            return batch
    return None


def _noise_like(x: Tensor) -> Tensor:
    return (torch.randn(x.shape) * (float(x.nan_to_num(0.0, 0.0, 0.0).abs().max()) or 1.0)).to(x.dtype)


def _like(x: Tensor | QuantTensor, values: Tensor) -> Tensor | QuantTensor:
    return QuantTensor(values, x.grid) if isinstance(x, QuantTensor) else values
