"""The standard operators whose exact form decides what ONNX Runtime fuses, each with its arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder
from core.backend.onnx.ops import conv, conv_transpose, max_pool


@placeholder("QuantizeLinear")
def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    return (torch.round(x / scale) + zero_point).clamp(limits.min, limits.max).to(zero_point.dtype)


@placeholder("DequantizeLinear")
def dequantize_linear(codes: Tensor, scale: Tensor, zero_point: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is not None:
        shape = (-1, *[1] * (codes.dim() - 1 - axis))
        scale, zero_point = scale.view(shape), zero_point.view(shape)
    return (codes.float() - zero_point) * scale


@placeholder("Clip")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.clamp(x, low, high)


@placeholder("Max")
def maximum(x: Tensor, low: Tensor) -> Tensor:
    return torch.maximum(x, low)


@placeholder("Gemm")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transB: int) -> Tensor:
    return F.linear(x, weight if transB else weight.T, bias)


PLACEHOLDERS = (quantize_linear, dequantize_linear, clip, maximum, conv, conv_transpose, gemm, max_pool)
