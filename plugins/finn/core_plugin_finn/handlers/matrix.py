"""Linear layers and convolutions: integer weights, and no bias."""

from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, sum_range
from core.backend.onnx.ops import conv, conv_transpose, matmul
from core.nn import QuantConv1d, QuantConv2d, QuantConvTranspose1d, QuantConvTranspose2d, QuantLinear
from core_plugin_finn.datatypes import BIPOLAR, IntType
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.layout import channels_first, channels_last, spatial
from core_plugin_finn.operand import Operand, require_exact
from core_plugin_finn.placeholders import annotate
from core_plugin_finn.streams import Stream, Wire
from core_plugin_finn.windows import drop_idle_padding, image_window, is_pointwise, transposed_window

Layer = QuantConv1d | QuantConv2d | QuantConvTranspose1d | QuantConvTranspose2d | QuantLinear


class _MatrixHandler(StreamHandler):
    weight: Tensor  # the integers, as the node takes them
    _output_dim: int

    def _accumulate(self, site: Site, operand: Operand, depthwise: bool) -> tuple[Stream, Tensor]:
        """The sums' stream, and the weight's integers with a row for each output."""
        layer = site.layer
        if not isinstance(layer, Layer) or layer.weight_quant is None:
            remedy = "Set `weight_quant`." if isinstance(layer, Layer) else f"Use Quant{type(layer).__name__}."
            raise UnsupportedError("its weights are not quantized, so FINN would leave it in software.", remedy)
        input_scale = operand.to_multiples()
        if len(input_scale) > 1 and not depthwise:
            raise UnsupportedError(
                "its input has a scale for each channel, so FINN would leave it in software.",
                "Use `per_channel=False` for the activation before it. After a `cat`, use `QuantCat(input_quant=...)`.",
            )
        grid = site.weight.grid
        scales = _by_output(layer, grid.scale.expand_as(layer.weight)).flatten(1)
        if not grid.per_tensor and scales.diff().any():
            raise UnsupportedError("its weight's scale varies within an output.", "Use one scale for each output.")
        weight, given = _by_output(layer, grid.steps(layer.weight)), operand.stream.wire
        self._binary, self._range = grid.kind == "binary", grid.step_range
        low, high = sum_range(weight, min(float(given.low.min()), 0), max(float(given.high.max()), 0))
        offset = 0.0 if site.bias is None else site.bias.data
        gain = input_scale * (grid.scale.flatten() if grid.per_tensor else scales[:, 0])
        wire = Wire(low=low, high=high, gain=gain, offset=offset, negate_weights=self._negate)
        require_exact(wire)
        if given.binary and (depthwise or not self._binary) and not getattr(layer, "transposed", False):
            self.warn(
                "its binary input takes two bits: FINN has XNOR layers only for dense layers with binary weights.",
                "Give it a `Ternary()` input, which costs no more" + ("." if depthwise else ", or `Binary()` weights."),
            )
        return Stream(wire), weight.float()

    def _ungrouped(self, weight: Tensor, layer: Any, depthwise: bool) -> Tensor:
        """The kernel of a dense or a depthwise convolution in two dimensions."""
        self.group = layer.groups if depthwise else 1
        if self.group != layer.groups:
            self.warn(
                f"FINN has no groups, so it is written as a dense convolution with {layer.groups} times the weights.",
                "Use `groups=1`, or a depthwise convolution with as many outputs as inputs.",
            )
            blocks = torch.block_diag(*weight.flatten(1).chunk(layer.groups))
            weight = blocks.view(len(weight), layer.in_channels, *weight.shape[2:])
        return weight if weight.dim() == 4 else weight.unsqueeze(-1)

    def _store(self, weight: Tensor) -> None:
        """Negating the lowest code of a range that is not narrow takes one more bit."""
        self.weight = nn.Buffer(weight.float().contiguous().add_(0.0))  # no negative zero
        low, high = min(self._range[0], float(weight.min())), max(self._range[1], float(weight.max()))
        self._datatype = BIPOLAR if self._binary and weight.all() else IntType.covering(low, high).name

    def _negate(self, sign: Tensor) -> None:
        self._store(self.weight * sign.view([-1 if dim == self._output_dim else 1 for dim in range(self.weight.dim())]))

    def _annotated(self) -> Tensor:
        return annotate(self.weight, finn_datatype=self._datatype)


class LinearHandler(_MatrixHandler):
    handled_layer = (QuantLinear, nn.Linear)
    _output_dim = 1

    def lower(self, site: Site, *operands: Operand) -> Stream:
        if len(operands[0].shape) != 2:
            cause = f"its input has {len(operands[0].shape)} dimensions, and FINN's linear layers take vectors."
            raise UnsupportedError(cause, "Flatten it first, or use a convolution with a kernel of 1.")
        stream, weight = self._accumulate(site, operands[0], depthwise=False)
        self._store(weight.T)
        return stream

    def compute(self, *tensors: Tensor) -> Tensor:
        return matmul(tensors[0], self._annotated())


class ConvHandler(_MatrixHandler):
    handled_layer = (QuantConv1d, QuantConv2d, nn.Conv1d, nn.Conv2d)
    _output_dim = 0

    def lower(self, site: Site, *operands: Operand) -> Stream:
        layer, (operand,) = site.layer, operands
        assert isinstance(layer, nn.Conv1d | nn.Conv2d)
        if len(operand.shape) != layer.weight.dim():
            raise UnsupportedError("its input has no batch dimension.", "Give the example one.")
        self.window = image_window(site, layer)
        is_padded = any(self.window["pads"])
        if is_padded and layer.padding_mode != "zeros":
            cause = f"FINN cannot pad in the mode '{layer.padding_mode}'."
            raise UnsupportedError(cause, "Pad with zeros, or not at all.")
        depthwise = layer.groups == layer.in_channels == layer.out_channels
        operand.to_multiples()
        if is_padded and operand.stream.wire.binary:
            cause = "it pads binary activations with zeros, and FINN's one bit has no code for zero."
            raise UnsupportedError(cause, "Use `padding=0`, or `Ternary()` for the activation before it.")
        stream, weight = self._accumulate(site, operand, depthwise)
        weight = self._ungrouped(weight, layer, depthwise)
        for dim, tap in drop_idle_padding(site, self.window).items():
            weight = weight.narrow(2 + dim, tap, 1)
        if depthwise and is_pointwise(self.window):  # FINN builds a depthwise layer only behind a sliding window
            weight, self._output_dim = weight.flatten().diag(), 1
        self._store(weight)
        return stream

    def compute(self, *tensors: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return channels_first(matmul(channels_last(tensors[0]), self._annotated()))
        return conv(spatial(tensors[0]), self._annotated(), group=self.group, **self.window)


class ConvTransposeHandler(_MatrixHandler):
    """The build script makes it a convolution over an image with zeros between its pixels and around them."""

    handled_layer = (QuantConvTranspose1d, QuantConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose2d)

    def lower(self, site: Site, *operands: Operand) -> Stream:
        layer, (operand,) = site.layer, operands
        assert isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d)
        if len(operand.shape) != layer.weight.dim():
            raise UnsupportedError("its input has no batch dimension.", "Give the example one.")
        self.window = window = transposed_window(site, layer)
        # FINN builds a depthwise layer only behind a sliding window.
        depthwise = layer.groups == layer.in_channels == layer.out_channels > 1 and window["kernel_shape"] != [1, 1]
        stream, weight = self._accumulate(site, operand, depthwise)
        weight, self._output_dim = self._ungrouped(weight, layer, depthwise), 0 if depthwise else 1
        self._store(weight.transpose(0, self._output_dim))
        return stream

    def compute(self, *tensors: Tensor) -> Tensor:
        return conv_transpose(spatial(tensors[0]), self._annotated(), group=self.group, **self.window)


def _by_output(layer: Any, weight: Tensor) -> Tensor:
    """A transposed convolution keeps (inputs, outputs of a group, ...). The others keep their outputs first."""
    if not getattr(layer, "transposed", False):
        return weight
    return torch.unflatten(weight, 0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
