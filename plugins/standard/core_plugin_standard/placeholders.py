"""The standard operators whose exact form decides what ONNX Runtime fuses, each with its arithmetic."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder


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


@placeholder("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
) -> Tensor:
    function = F.conv1d if len(kernel_shape) == 1 else F.conv2d
    return function(F.pad(x, torch_pads(pads)), weight, bias, list(strides), 0, list(dilations), group)


@placeholder("Gemm")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transB: int) -> Tensor:
    return F.linear(x, weight if transB else weight.T, bias)


@placeholder("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> Tensor:
    function: Callable[..., Tensor] = F.max_pool1d if len(kernel_shape) == 1 else F.max_pool2d
    return function(F.pad(x, torch_pads(pads), value=-torch.inf), kernel_shape, strides, 0, dilations)


def torch_pads(pads: Sequence[int]) -> list[int]:
    """From ONNX's order, all beginnings and then all ends, to `F.pad`'s: in pairs, from the last dimension."""
    dims = len(pads) // 2
    return [pads[dim + side] for dim in reversed(range(dims)) for side in (0, dims)]


PLACEHOLDERS = (quantize_linear, dequantize_linear, clip, conv, gemm, max_pool)
