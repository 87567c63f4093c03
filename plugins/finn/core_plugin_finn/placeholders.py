"""The nodes of FINN-ONNX, each with its arithmetic."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder
from core.backend.onnx.ops import conv, conv_transpose, matmul, max_pool, torch_pads

DOMAIN = "qonnx.custom_op.general"


@placeholder(f"{DOMAIN}::MultiThreshold")
def multi_threshold(
    x: Tensor, thresholds: Tensor, *, out_dtype: str, out_bias: float, data_layout: str | None, out_scale: float = 1.0
) -> Tensor:
    """Counts the thresholds that `x` has reached. They have one row, or one for each entry of dimension 1."""
    rows = thresholds.view(len(thresholds), *[1] * (x.dim() - 2), -1)
    return (x.unsqueeze(-1) >= rows).sum(-1).float() * out_scale + out_bias


@placeholder(f"{DOMAIN}::QuantAvgPool2d")
def quant_avg_pool2d(x: Tensor, *, kernel: int, stride: int, ibits: int, obits: int, signed: int) -> Tensor:
    """Each window's sum, shifted right until the largest possible one fits in `obits`."""
    shift = max(sum_width(ibits, kernel) - obits, 0)
    return torch.floor(F.avg_pool2d(x, kernel, stride, divisor_override=1) / 2**shift)


def sum_width(ibits: int, kernel: int) -> int:
    """The width of QuantAvgPool2d's accumulator, signed or not."""
    return (((1 << ibits) - 1) * kernel * kernel).bit_length()


@placeholder(f"{DOMAIN}::Annotate")
def annotate(x: Tensor, *, finn_datatype: str) -> Tensor:
    """Says which type `x` has. It is no node of the finished file: `WriteAnnotations` takes it out."""
    return x.clone()


@placeholder("Mul")
def mul(x: Tensor, y: Tensor) -> Tensor:
    return x * y


@placeholder("DequantizeLinear")
def dequantize(codes: Tensor, scale: Tensor) -> Tensor:
    """With one scale, or one for each entry of dimension 1."""
    return codes.float() * (scale.view(-1, *[1] * (codes.dim() - 2)) if scale.dim() else scale)


@placeholder("Sum")
def total(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@placeholder("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return x.permute(*perm).contiguous()


@placeholder("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "CRD") -> Tensor:
    return F.pixel_shuffle(x, blocksize)


@placeholder(f"{DOMAIN}::Labels")
def labels(x: Tensor, *, k: int) -> Tensor:
    """The indices of the `k` largest, the lowest first among equals. `WriteTopK` makes a TopK of it."""
    return x.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()


def resize_by(rows: int, columns: int) -> Callable[..., Tensor]:
    """Repeats the pixels of a channels-last image. The result's shape must be known without reading `scales`."""

    @placeholder("Resize")
    def resize(x: Tensor, roi: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
        return x.repeat_interleave(rows, 1).repeat_interleave(columns, 2)

    return resize


def pad_by(amounts: Sequence[int]) -> Callable[..., Tensor]:
    """The same for zeros around a channels-last image: at the top, left, bottom and right."""

    @placeholder("Pad")
    def pad(x: Tensor, pads: Tensor, value: Tensor, axes: Tensor) -> Tensor:
        return F.pad(x, [0, 0, *torch_pads(amounts)])

    return pad


PLACEHOLDERS = (
    *(multi_threshold, quant_avg_pool2d, conv, conv_transpose, matmul, max_pool),
    *(mul, dequantize, total, transpose, depth_to_space),
)
