"""Pooling layers. Each computes what its torch layer does; only an `output_quant` rounds or truncates."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from core._options import require, strict_options
from core.nn.kernel import Kernel, as_the_kernel
from core.nn.layer import Quant, QuantLayer, Value, layer_options
from core.tensor import QuantTensor, algebra
from core.tensor.quant_tensor import exact

Size = int | tuple[int, ...]


@strict_options
class _QuantMaxPool(QuantLayer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        require(not return_indices, self, "return_indices", True, "False, or use torch's layer, which keeps the grid")
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode, **layer_options(locals()))

    def compute(self, x: Value) -> Value:
        return self._float_forward(x)


class QuantMaxPool1d(_QuantMaxPool, nn.MaxPool1d):
    """`nn.MaxPool1d`, whose output lies on its input's grid."""


class QuantMaxPool2d(_QuantMaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d`, whose output lies on its input's grid."""


@strict_options
class QuantAvgPool2d(QuantLayer, nn.AvgPool2d):  # type: ignore[misc]
    """`nn.AvgPool2d`. Where all windows have one divisor, the output lies on the input's grid divided by it."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        super().__init__(*window, **layer_options(locals()))

    def compute(self, x: Value) -> Value:
        y = as_the_kernel(self, lambda kernel: kernel.average(self, x, self), lambda: self._float_forward(exact(x)), x)
        area = math.prod(_pair(self.kernel_size))
        whole_windows = not self.ceil_mode and (self.count_include_pad or not any(_pair(self.padding)))
        divisor = self.divisor_override or (area if whole_windows else 0)
        return _averaged(x, y, area, divisor) if divisor > 0 else y


@strict_options
class QuantAdaptiveAvgPool2d(QuantLayer, nn.AdaptiveAvgPool2d):  # type: ignore[misc]
    """`nn.AdaptiveAvgPool2d`. Where the windows tile the input, it is an ordinary average pool, grid included."""

    def __init__(
        self,
        output_size: int | tuple[int | None, int | None],
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        super().__init__(output_size, **layer_options(locals()))

    def compute(self, x: Value) -> Value:
        sizes = [(size, out or size) for size, out in zip(x.shape[-2:], _pair(self.output_size), strict=True)]
        if any(size % out for size, out in sizes):
            return self._float_forward(exact(x))
        # One sum and one division, as in hardware. torch's adaptive pool divides by the height, then by the width.
        height, width = (size // out for size, out in sizes)

        def stated(kernel: Kernel) -> Tensor | None:
            return kernel.average(self, x, nn.AvgPool2d((height, width)))

        y = as_the_kernel(self, stated, lambda: F.avg_pool2d(exact(x), (height, width)), x)
        return _averaged(x, y, height * width, height * width)


def _pair(size: Any) -> tuple[Any, ...]:
    return tuple(size) if isinstance(size, (tuple, list)) else (size, size)


def _averaged(x: Value, y: Tensor, area: int, divisor: int) -> Value:
    if not isinstance(x, QuantTensor) or not algebra.constant_over(x.grid, 2):
        return y
    grid = algebra.mean_of(x.grid, area, divisor)
    return y if grid is None else QuantTensor(y, grid)
