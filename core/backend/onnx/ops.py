"""Placeholders for the standard operators that consumers want with every attribute written out."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend.placeholders import placeholder

Ints = Sequence[int]

__all__ = ["conv", "conv_transpose", "matmul", "max_pool", "torch_pads"]


@placeholder("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    group: int,
) -> Tensor:
    """ONNX's Conv, in one to three dimensions."""
    function = (F.conv1d, F.conv2d, F.conv3d)[len(kernel_shape) - 1]
    return function(F.pad(x, torch_pads(pads)), weight, bias, list(strides), 0, list(dilations), group)


@placeholder("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    output_padding: Ints,
    group: int,
) -> Tensor:
    """ONNX's ConvTranspose, in one to three dimensions."""
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(kernel_shape) - 1]
    y = function(x, weight, bias, list(strides), 0, list(output_padding), group, list(dilations))
    return F.pad(y, [-pad for pad in torch_pads(pads)])


@placeholder("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


@placeholder("MatMul")
def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """ONNX's MatMul, which never becomes a Gemm."""
    return x @ weight


@placeholder("MaxPool")
def max_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints, pads: Ints, dilations: Ints | None = None) -> Tensor:
    """ONNX's MaxPool, in one or two dimensions."""
    function: Callable[..., Tensor] = F.max_pool1d if len(kernel_shape) == 1 else F.max_pool2d
    return function(F.pad(x, torch_pads(pads), value=-torch.inf), kernel_shape, strides, 0, dilations or 1)


def torch_pads(pads: Ints) -> list[int]:
    """From ONNX's order, all beginnings and then all ends, to `F.pad`'s: in pairs, from the last dimension."""
    dims = len(pads) // 2
    return [pads[dim + side] for dim in reversed(range(dims)) for side in (0, dims)]
