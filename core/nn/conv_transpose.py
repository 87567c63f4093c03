"""The quantized transposed convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core._options import require, strict_options
from core._torch import Conv, padding_finder
from core.nn.conv import Size
from core.nn.layer import Quant, Value, layer_options
from core.nn.weighted import INT8, WeightedLayer, WeightLayout
from core.tensor.quant_tensor import exact


@strict_options
class _QuantConvTranspose(WeightedLayer):
    in_channels: int
    out_channels: int
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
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
        require(padding_mode == "zeros", self, "padding_mode", padding_mode, "'zeros', the only mode that torch has")
        geometry = in_channels, out_channels, kernel_size, stride, padding, output_padding, groups, bias, dilation
        super().__init__(*geometry, padding_mode, device, dtype, **layer_options(locals()))

    def forward(self, input: Value, output_size: Sequence[int] | None = None) -> Value:
        if output_size is None:
            return super().forward(input)
        x = self._enter(input)
        extra = output_padding_for(self, exact(x), output_size)
        return self._leave(self._accumulate(x if self.input_quant is None else self.input_quant(x), extra), input.dtype)

    def apply_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None, extra: Any = None) -> Tensor:
        assert isinstance(self, Conv)
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.dim() - 3]
        options: Any = self.stride, self.padding, extra or self.output_padding, self.groups, self.dilation
        return function(x, self.weight_as_stored(weight), bias, *options)

    def weight_by_output(self, weight: Tensor) -> Tensor:
        return torch.unflatten(weight, 0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def weight_as_stored(self, by_output: Tensor) -> Tensor:
        return self.weight_by_output(by_output)  # swapping twice restores it

    @property
    def weight_layout(self) -> WeightLayout:
        return WeightLayout(self.in_channels, self.out_channels, self.groups, 1 - self.weight.dim())

    def count_products(self, input_shape: torch.Size, output_shape: torch.Size) -> int:
        return input_shape.numel() * self.weight.shape[1:].numel()


class QuantConvTranspose1d(_QuantConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc]
    """`nn.ConvTranspose1d`, quantized as `QuantConv1d` is. `per_channel` gives each output channel a scale."""


class QuantConvTranspose2d(_QuantConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc]
    """`nn.ConvTranspose2d`, quantized as `QuantConv2d` is. `per_channel` gives each output channel a scale."""


class QuantConvTranspose3d(_QuantConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc]
    """`nn.ConvTranspose3d`, quantized as `QuantConv3d` is. `per_channel` gives each output channel a scale."""


def output_padding_for(layer: Any, x: Tensor, output_size: Sequence[int]) -> Any:
    """The `output_padding` with which a transposed convolution gives `output_size`."""
    geometry = layer.stride, layer.padding, layer.kernel_size, len(layer.stride), layer.dilation
    return padding_finder(layer)(x, list(output_size), *geometry)
