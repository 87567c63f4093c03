"""The nodes of QONNX, each with its arithmetic."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder
from core.backend.onnx.ops import conv, conv_transpose, matmul, max_pool
from core.function import binary_sign, max_int, min_int

Ints = Sequence[int]

DOMAIN = "qonnx.custom_op.general"


def _half_away(x: Tensor) -> Tensor:
    whole = x.trunc()
    return whole + x.sign() * ((x - whole).abs() >= 0.5)


_ROUNDING: dict[str, Callable[[Tensor], Tensor]] = {"ROUND": torch.round, "FLOOR": torch.floor, "CEIL": torch.ceil}
_ROUNDING |= {"DOWN": torch.trunc, "HALF_UP": _half_away}


def _clamped(x: Tensor, bits: Tensor, signed: int, narrow: int) -> Tensor:
    return torch.clamp(x, min_int(bool(signed), bool(narrow), bits), max_int(bool(signed), bool(narrow), bits))


@placeholder(f"{DOMAIN}::Quant")
def quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, bits: Tensor, *, signed: int, narrow: int, rounding_mode: str
) -> Tensor:
    """The zero point goes in before the rounding, so it can move a tie."""
    return (_ROUNDING[rounding_mode](_clamped(x / scale + zero_point, bits, signed, narrow)) - zero_point) * scale


@placeholder(f"{DOMAIN}::FloatQuant")
def float_quant(
    x: Tensor,
    scale: Tensor,
    exponent_bits: Tensor,
    mantissa_bits: Tensor,
    bias: Tensor,
    largest: Tensor,
    *,
    rounding_mode: str,
    has_inf: int = 0,
    has_nan: int = 0,
    has_subnormal: int = 1,
    saturation: int = 1,
) -> Tensor:
    """As this plugin writes it: with subnormal numbers, and saturating."""
    steps = torch.clamp(x / scale, -largest, largest)
    step = torch.exp2(torch.maximum(steps.abs().log2().floor(), 1 - bias) - mantissa_bits)
    return _ROUNDING[rounding_mode](steps / step) * step * scale


@placeholder(f"{DOMAIN}::BipolarQuant")
def bipolar_quant(x: Tensor, scale: Tensor) -> Tensor:
    return binary_sign(x) * scale


@placeholder(f"{DOMAIN}::Trunc")
def trunc(
    x: Tensor, scale: Tensor, zero_point: Tensor, in_bits: Tensor, out_bits: Tensor, *, rounding_mode: str = "FLOOR"
) -> Tensor:
    """The form of the domain's version 1, with a zero point of 0. Older readers take version 2 for it, unawares."""
    return _ROUNDING[rounding_mode](torch.round(x / scale) / torch.exp2(in_bits - out_bits)) * scale


@placeholder("AveragePool")
def average_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints, pads: Ints, count_include_pad: int) -> Tensor:
    return F.avg_pool2d(x, list(kernel_shape), list(strides), list(pads[:2]), False, bool(count_include_pad))


@placeholder("BatchNormalization")
def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    return (x - mean.view(shape)) * (scale / (variance + epsilon).sqrt()).view(shape) + bias.view(shape)


def resize_by(factor: int) -> Callable[..., Tensor]:
    """Repeats the pixels of a channels-last image. The result's shape must be known without reading `scales`."""

    @placeholder("Resize")
    def resize(x: Tensor, roi: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
        return x.repeat_interleave(factor, 1).repeat_interleave(factor, 2)

    return resize


PLACEHOLDERS = (
    quant,
    float_quant,
    bipolar_quant,
    trunc,
    average_pool,
    batch_norm,
    conv,
    conv_transpose,
    matmul,
    max_pool,
)
