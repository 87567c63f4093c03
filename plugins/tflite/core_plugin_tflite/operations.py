"""Reads the options of torch's layers, for the arithmetic and for the file alike."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

AVERAGE_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)
MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d)
# The steps that the kernels give, whatever the file says.
PROBABILITY_SCALE, TANH_SCALE = 1 / 256, 1 / 128
Pair = tuple[int, int]


def pair(sizes: Any, dims: int, first: int = 1) -> Pair:
    """A sequence is an image with one row, which has `first` in the place of the height's size."""
    sizes = [sizes] if isinstance(sizes, int) else [*sizes]
    return (sizes[0] if dims == 2 else first), sizes[-1]


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    @classmethod
    def of(cls, pool: Any, shape: Sequence[int]) -> "Window | None":
        """None if the windows differ in size or have gaps, or if the divisor is not a count."""
        dims = len(shape) - 2
        if dims != (1 if "1d" in type(pool).__name__ else 2) or getattr(pool, "divisor_override", None):
            return None
        if not hasattr(pool, "output_size"):
            sizes = pair(pool.kernel_size, dims), pair(pool.stride, dims), pair(pool.padding, dims, 0)
            is_dense = pair(getattr(pool, "dilation", 1), dims) == (1, 1)
            return cls(*sizes, pool.ceil_mode, getattr(pool, "count_include_pad", True)) if is_dense else None
        sizes_ = zip(pair(shape[2:], dims), pair(pool.output_size, dims), strict=True)
        (height, odd_rows), (width, odd_columns) = (divmod(size, count or size) for size, count in sizes_)
        return None if odd_rows or odd_columns else cls((height, width), (height, width))

    def is_global(self, shape: Sequence[int]) -> bool:
        return self.padding == (0, 0) and self.kernel == pair(shape[2:], len(shape) - 2)

    def sums(self, image: Tensor) -> Tensor:
        return F.avg_pool2d(image.double(), *self, divisor_override=1).long()

    def counts(self, image: Tensor) -> Tensor:
        """What torch divides each sum by."""
        ones = torch.ones_like(image[:1, :1], dtype=torch.float64)
        return (self.sums(ones) / F.avg_pool2d(ones, *self)).round().long()


def is_call(operation: Any, function: Any) -> bool:
    """`core.quantize` shows a mean, and a sum or a product with a number, as a partial function."""
    return isinstance(operation, functools.partial) and operation.func is function


def mean_dims(operation: Any, shape: Sequence[int]) -> list[int] | None:
    """For a mean or a global pool."""
    if is_call(operation, torch.mean):
        dims = operation.keywords.get("dim", operation.keywords.get("axis"))
        return sorted(dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape))))
    window = Window.of(operation, shape) if isinstance(operation, AVERAGE_POOLS) else None
    return [*range(2, len(shape))] if window is not None and window.is_global(shape) else None


def result_shape(operation: Any, shape: Sequence[int]) -> torch.Size:
    if isinstance(operation, nn.Upsample):  # a quantized one would call its kernel
        return nn.Upsample.forward(operation, torch.empty(shape, device="meta")).shape
    return torch.Size(operation(torch.empty(shape, device="meta")).shape)


def is_linear_resize(operation: Any) -> bool:
    return isinstance(operation, nn.Upsample) and operation.mode in ("linear", "bilinear")


def is_rectifier(operation: Any) -> bool:
    return isinstance(operation, nn.ReLU) or (isinstance(operation, nn.Hardtanh) and operation.min_val == 0)
