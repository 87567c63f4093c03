"""What ONNX Runtime's integer kernels compute on x86 with AVX2 or later. Every operation rounds to float32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, QuantTensor
from core.backend import Arithmetic, QuantProduct, Site
from core.nn import (
    QuantAdaptiveAvgPool2d,
    QuantAvgPool2d,
    QuantConv1d,
    QuantConv2d,
    QuantConv3d,
    QuantEltwiseAdd,
    QuantLinear,
)
from core_plugin_standard.handlers.kernels import is_transparent
from core_plugin_standard.storage import stored_zero_point


class RuntimeArithmetic(Arithmetic):
    def takes(self, layer: nn.Module, operands: Sequence[QuantTensor], output: Grid | None) -> bool:
        if any(x.grid.bits > 8 or x.grid.block is not None for x in operands):
            return False
        if output is None:
            return isinstance(layer, QuantLinear)
        if (output.kind, output.rounding) != ("int", "half_even") or output.bits > 8:
            return False
        if isinstance(layer, QuantEltwiseAdd):
            return operands[0].value.shape == operands[1].value.shape
        if isinstance(layer, QuantAvgPool2d):  # with these two, the file has a convolution and a division
            return not layer.ceil_mode and not layer.divisor_override and operands[0].ndim == 4
        if isinstance(layer, QuantAdaptiveAvgPool2d):
            return operands[0].value.ndim == 4
        return isinstance(layer, QuantConv1d | QuantConv2d | QuantConv3d | QuantLinear | QuantProduct)

    def fuses(self, site: Site) -> bool:
        return is_transparent(site)

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        """QLinearConv, QLinearMatMul and QGemm."""
        return sums.float().mul_(input_scale * weight_scale / output.scale).round_()

    def add(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        """QLinearAdd works on the stored codes, and rounds after it has added the output's zero point."""
        zero_a, zero_b, zero_sum = map(stored_zero_point, (a.grid, b.grid, output))
        ratio_a, ratio_b = a.scale / output.scale, b.scale / output.scale
        offset = zero_sum - _fused_multiply_add(ratio_a, zero_a, ratio_b * zero_b)
        partial = _fused_multiply_add(_steps(b) + zero_b, ratio_b, offset)
        return _fused_multiply_add(_steps(a) + zero_a, ratio_a, partial).round_() - zero_sum

    def multiply(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        """QLinearMul also rounds after it has added the zero point."""
        zero_point = stored_zero_point(output)
        return (_steps(a) * _steps(b)).mul_(a.scale * b.scale / output.scale).add_(zero_point).round_() - zero_point

    def average(self, x: QuantTensor, pool: nn.AvgPool2d, output: Grid) -> Tensor:
        """Over a whole image it sums integers. Otherwise it sums real values, row by row, as torch does."""
        kernel, padding = (size if isinstance(size, Sequence) else (size,) for size in (pool.kernel_size, pool.padding))
        if (kernel[0], kernel[-1]) == x.shape[-2:] and not any(padding):
            sums = _steps(x).long().sum((-2, -1), keepdim=True)
            return (sums.float() * (x.scale / (output.scale * (kernel[0] * kernel[-1])))).round()
        means = F.avg_pool2d(x.value, pool.kernel_size, pool.stride, pool.padding, False, pool.count_include_pad)
        return (means / output.scale + stored_zero_point(output)).round() - stored_zero_point(output)


def _steps(x: QuantTensor) -> Tensor:
    return x.grid.steps(x.value)


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """With one rounding. A code times a float32 has 32 bits, so float64 holds the sum."""
    return torch.addcmul(c.double(), a.double(), b.double()).float()
