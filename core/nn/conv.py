"""The quantized convolutions."""

from typing import Any

from torch import Tensor, nn

from core._options import strict_options
from core._torch import conv_forward
from core.nn.layer import Quant, layer_options
from core.nn.weighted import INT8, WeightedLayer

Size = int | tuple[int, ...]


@strict_options
class _QuantConv(WeightedLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        geometry = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(*geometry, device, dtype, **layer_options(locals()))

    def apply_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = conv_forward(self)(x, weight, bias)
        return result


class QuantConv1d(_QuantConv, nn.Conv1d):  # type: ignore[misc]
    """`nn.Conv1d` with a quantized weight and, if asked, a quantized bias, input and output."""


class QuantConv2d(_QuantConv, nn.Conv2d):  # type: ignore[misc]
    """`nn.Conv2d` with a quantized weight and, if asked, a quantized bias, input and output."""


class QuantConv3d(_QuantConv, nn.Conv3d):  # type: ignore[misc]
    """`nn.Conv3d` with a quantized weight and, if asked, a quantized bias, input and output."""
