"""Convolutions, linear layers and what is left of a batch norm."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from core import QuantTensor, UnsupportedError
from core.backend import sum_range
from core_plugin_tflite.formats import HIGHEST, LOWEST, Int8, weight_bits
from core_plugin_tflite.operations import pair
from core_plugin_tflite.writing import layout
from core_plugin_tflite.writing.builder import Builder, image_shape
from core_plugin_tflite.writing.graph import Tensor
from core_plugin_tflite.writing.layout import Value
from core_plugin_tflite.writing.padding import padded, windowed

_MOST_MULTIPLIER = 256  # XNNPACK's, and Micro's sums have room for it
_INT32 = 2**31


class _Constants:
    """A layer's weight with a row for each output, and its bias."""

    def __init__(self, builder: Builder, x: Value) -> None:
        layer: Any = builder.site.layer
        weight, bias = builder.site.weight, builder.site.bias
        _require_integers(weight, layer)
        self._builder, self.output = builder, Int8.of(builder.target())
        self.is_packed = builder.runtime.arithmetic.packs(layer, weight)
        self.steps = layer.weight_by_output(weight.grid.steps(weight.value))
        scales = layer.weight_by_output(weight.scale.expand(weight.shape)).flatten(1)[:, 0]
        self.scales = scales[:1] if weight.scale.numel() == 1 else scales
        self._bias_scales = self.scales * x.tensor.form.scale
        self._bias = torch.zeros(len(scales)) if bias is None else self._bias_steps(bias)
        ends = sum_range(self.steps, LOWEST - x.tensor.form.zero_point, HIGHEST - x.tensor.form.zero_point)
        if (largest := torch.maximum(*(end.abs() for end in ends))).max() >= _INT32:
            raise UnsupportedError("its sums can overflow 32 bits.", "Give it fewer inputs, or narrower weights.")
        ratios = self._bias_scales / self.output.scale
        fits = ((largest + self._bias.abs()) * (2 * ratios).clamp(min=1) < _INT32) | (ratios < 1)
        builder.require_scales(fits.all() and ratios.max() < _MOST_MULTIPLIER, "its output's steps are too fine")

    def _bias_steps(self, bias: Any) -> torch.Tensor:
        if not isinstance(bias, QuantTensor) or not bias.scale.flatten().allclose(self._bias_scales, 1e-6, 0):
            raise UnsupportedError("its bias is not an integer on the grid of its sums.", "Set `bias_quant=IntBias()`.")
        return bias.grid.steps(bias.value)

    def tensors(self, steps: torch.Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
        """`steps` are the weight's, in the operator's order."""
        key, kind = self._builder.site.key, "INT4" if self.is_packed else "INT8"
        codes, bias = steps.numpy().astype(np.int8), self._bias.numpy().astype(np.int32)
        return (
            Tensor(f"{key}/weight", codes.shape, kind=kind, data=codes, scales=self.scales.numpy(), axis=axis),
            Tensor(f"{key}/bias", bias.shape, kind="INT32", data=bias, scales=self._bias_scales.numpy()),
        )


def _require_integers(weight: Any, layer: Any) -> None:
    remedy = "Use a symmetric `Int` of up to 8 bits, with one scale or `per_channel=True`."
    if not isinstance(weight, QuantTensor):
        raise UnsupportedError("its weight is not quantized.", remedy)
    scales = layer.weight_by_output(weight.scale.expand(weight.shape)).flatten(1)
    if weight_bits(weight) is None or not bool((scales == scales[:, :1]).all()):
        raise UnsupportedError(f"its weight is {weight.grid.name}, with steps that -127 to 127 do not hold.", remedy)


def linear(builder: Builder, x: Value) -> Value:
    """The weight's columns follow the order in which the file holds the features, as after a flattened image."""
    constants, shape, inputs = _Constants(builder, x), builder.site.output_shape, x.shape[-1]
    assert shape is not None
    rows = x.index.reshape(-1, inputs)
    steps, columns = constants.steps, rows[0].argsort()
    if rows.numel() == x.tensor.size and layout.is_in_order(rows[:, columns]):
        steps, source = steps[:, columns], x.tensor
    else:
        source = builder.arranged(x, range(len(x.shape)))
    if constants.is_packed and not builder.runtime.has_int4_linear:
        operands = builder.reshaped(source, (1, 1, len(rows), inputs)), *constants.tensors(steps[:, None, None])
        options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
        result = builder.add("CONV_2D", operands, (1, 1, len(rows), len(steps)), constants.output, options, 7)
    else:
        operands = builder.reshaped(source, rows.shape), *constants.tensors(steps)
        version = 12 if len(constants.scales) > 1 else 10 if constants.is_packed else None
        options = schema.FullyConnectedOptionsT()
        result = builder.add("FULLY_CONNECTED", operands, (len(rows), len(steps)), constants.output, options, version)
    return Value.of(result, shape, range(len(shape)))


def scale_bias(builder: Builder, x: Value) -> Value:
    constants, order = _Constants(builder, x), layout.channels_last(len(x.shape))
    shape = image_shape(x.shape) if len(x.shape) <= 4 else (x.shape[0], 1, math.prod(x.shape[2:]), x.shape[1])
    operands = builder.arranged(x, order, shape), *constants.tensors(constants.steps.view(1, 1, 1, -1), axis=3)
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, 1, 1, 1)
    version = 7 if constants.is_packed else None
    result = builder.add("DEPTHWISE_CONV_2D", operands, shape, constants.output, options, version)
    return Value.of(result, x.shape, order, len(x.shape) > 2)


def convolution(builder: Builder, x: Value) -> Value:
    layer: Any = builder.site.layer
    constants, dims, shape = _Constants(builder, x), _dims(layer, x), image_shape(builder.site.output_shape or ())
    steps = constants.steps if dims == 2 else constants.steps[:, :, None]
    stride, dilation = pair(layer.stride, dims), pair(layer.dilation, dims)
    reach = [(size - 1) * gap + 1 for size, gap in zip(steps.shape[2:], dilation, strict=True)]
    if isinstance(layer.padding, str):
        pads = [((size - 1) // 2, size // 2) if layer.padding == "same" else (0, 0) for size in reach]
    else:
        pads = [(size, size) for size in pair(layer.padding, dims, 0)]
    source = builder.image(x)
    if layer.padding_mode != "zeros":
        source, pads = padded(builder, source, [(0, 0), *pads, (0, 0)], layer.padding_mode), [(0, 0)] * 2
    source, padding = windowed(builder, source, shape, reach, stride, [before for before, _ in pads])
    geometry = {"padding": padding, "strideH": stride[0], "strideW": stride[1]}
    geometry |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    version = 7 if constants.is_packed else None
    if layer.groups == layer.in_channels > 1:
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=layer.out_channels // layer.groups, **geometry)
        operands = source, *constants.tensors(steps.permute(1, 2, 3, 0), axis=3)
        return builder.as_image(builder.add("DEPTHWISE_CONV_2D", operands, shape, constants.output, options, version))
    operands, options = (source, *constants.tensors(steps.permute(0, 2, 3, 1))), schema.Conv2DOptionsT(**geometry)
    version = version or (6 if layer.groups > 1 else None)
    return builder.as_image(builder.add("CONV_2D", operands, shape, constants.output, options, version))


def transposed_convolution(builder: Builder, x: Value) -> Value:
    """The operator has neither groups nor dilation, so those become zeros in its weight. Other padding is cut off."""
    layer: Any = builder.site.layer
    constants, dims, shape = _Constants(builder, x), _dims(layer, x), image_shape(builder.site.output_shape or ())
    source, stride, crop = builder.image(x), pair(layer.stride, dims), pair(layer.padding, dims, 0)
    steps = _dense(
        constants.steps if dims == 2 else constants.steps[:, :, None], layer.groups, pair(layer.dilation, dims)
    )
    axes = [*zip(source.shape[1:3], shape[1:3], steps.shape[2:], stride, crop, strict=True)]
    if all(after == size * step and cut == max(kernel - step, 0) // 2 for size, after, kernel, step, cut in axes):
        padding, whole, crop = schema.Padding.SAME, shape, (0, 0)
    else:
        rows, columns = (max(cut + after - (size - 1) * step - kernel, 0) for size, after, kernel, step, cut in axes)
        steps, padding = F.pad(steps, (0, columns, 0, rows)), schema.Padding.VALID
        sizes = zip(source.shape[1:3], stride, steps.shape[2:], strict=True)
        whole = shape[0], *[(size - 1) * step + kernel for size, step, kernel in sizes], shape[3]
    weight, bias = constants.tensors(steps.permute(0, 2, 3, 1))
    operands = builder.integers("shape", whole), weight, source, bias
    options = schema.TransposeConvOptionsT(padding, stride[1], stride[0])
    result = builder.add("TRANSPOSE_CONV", operands, whole, constants.output, options)
    ranges = [range(start, start + size) for start, size in zip((0, *crop, 0), shape, strict=True)]
    return builder.as_image(builder.cropped(result, ranges))


def _dense(steps: torch.Tensor, groups: int, dilation: tuple[int, int]) -> torch.Tensor:
    reach = [(size - 1) * gap + 1 for size, gap in zip(steps.shape[2:], dilation, strict=True)]
    result = steps.new_zeros(groups, len(steps) // groups, groups, steps.shape[1], *reach)
    for group, part in enumerate(steps.chunk(groups)):
        result[group, :, group, :, :: dilation[0], :: dilation[1]] = part
    return result.flatten(2, 3).flatten(0, 1)


def _dims(layer: nn.Module, x: Value) -> int:
    dims = 1 if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d) else 2
    if len(x.shape) != dims + 2:
        raise UnsupportedError("its input has no batch dimension.", "Pass a batch, as `x[None]`.")
    return dims
