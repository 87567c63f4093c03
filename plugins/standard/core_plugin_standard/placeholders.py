"""The standard operators whose exact form decides what ONNX Runtime fuses, each with its arithmetic."""

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder
from core.backend.onnx.ops import conv, conv_transpose, max_pool

# Nodes of this domain only tell the transforms where to work, and are gone from the file.
MARKS = "core_plugin_standard"


@placeholder("QuantizeLinear")
def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int | None = None) -> Tensor:
    zero_point = scale.new_zeros(scale.shape, dtype=torch.uint8) if zero_point is None else zero_point
    if axis is not None:
        scale, zero_point = (each.view(-1, *[1] * (x.dim() - 1 - axis)) for each in (scale, zero_point))
    if zero_point.is_floating_point():
        largest = torch.finfo(zero_point.dtype).max
        return (x / scale).clamp(-largest, largest).to(zero_point.dtype)
    limits = torch.iinfo(zero_point.dtype)
    return (torch.round(x / scale) + zero_point).clamp(limits.min, limits.max).to(zero_point.dtype)


@placeholder("DequantizeLinear")
def dequantize_linear(codes: Tensor, scale: Tensor, zero_point: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is not None:
        shape = (-1, *[1] * (codes.dim() - 1 - axis))
        scale, zero_point = scale.view(shape), zero_point.view(shape)
    return (codes.float() - zero_point.float()) * scale


@placeholder("Clip")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.clamp(x, low, high)


@placeholder("Max")
def maximum(x: Tensor, low: Tensor) -> Tensor:
    return torch.maximum(x, low)


@placeholder("Gemm")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transB: int) -> Tensor:
    return F.linear(x, weight if transB else weight.T, bias)


@placeholder("Cast")
def to_float(codes: Tensor, *, to: int = onnx.TensorProto.FLOAT) -> Tensor:
    return codes.float()


@placeholder("Gather")
def gather(table: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= table.dim()
    picked = table.index_select(axis, indices.flatten())
    return picked.reshape((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))


@placeholder("Abs")
def magnitude(x: Tensor) -> Tensor:
    return x.abs()


@placeholder("ReduceMax")
def largest_of_row(x: Tensor, last_axis: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True)


@placeholder("Flatten")
def as_rows(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.reshape(-1, x.shape[-1])


@placeholder("Mul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@placeholder("Sub")
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@placeholder("com.microsoft::MatMulIntegerToFloat")
def integer_matmul(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, x_zero: Tensor, weight_zero: Tensor | None = None
) -> Tensor:
    steps = weight.double() if weight_zero is None else weight.double() - weight_zero
    return ((x.double() - x_zero) @ steps).float() * (x_scale * weight_scale)


PLACEHOLDERS = (
    *(quantize_linear, dequantize_linear, clip, maximum, conv, conv_transpose, gemm, max_pool),
    *(as_rows, to_float, gather, magnitude, largest_of_row, multiply, subtract, integer_matmul),
)
