"""Linear layers, convolutions, and average pools, which hls4ml takes only as convolutions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import AvgPoolHandler as Pool
from core.backend.onnx import Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, matmul
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantConv1d, QuantConv2d, QuantLinear
from core_plugin_qonnx.handlers.matrix import conv_window, parts_of
from core_plugin_qonnx.hls4ml.sites import require_rank
from core_plugin_qonnx.nodes import ByChannel, Mul, Stored, plain_grid


def _fixed_point(values: Tensor, grid: Grid | None) -> Grid | None:
    """One type for values on a power-of-two grid: with its finest scale, and as many bits as they then need."""
    if grid is None or not grid.power_of_two:
        return None
    scale = grid.scale.detach().min()
    steps = values.double() / scale
    return plain_grid(scale, min(float(steps.min()), -1), float(steps.max()))


class _MatrixHandler(ONNXBaseHandler):
    def _store(self, site: Site) -> tuple[Tensor, Grid | None]:
        """Keeps the bias and what follows the product, and returns the weight that goes into it.

        hls4ml fails on a Quant with a scale for each channel. So scales that are no powers of two follow the product.
        """
        (weight, grid), bias = parts_of(site.weight), None if site.bias is None else parts_of(site.bias)
        self.after = nn.Sequential()
        self.bias = None if bias is None else Stored(bias[0], _fixed_point(*bias))
        if grid is None:
            remedy = "Use QuantLinear, QuantConv1d or QuantConv2d, with a `weight_quant`."
            raise UnsupportedError("its weights are not quantized, so hls4ml would round them by itself.", remedy)
        if grid.power_of_two:
            return weight, _fixed_point(weight, grid)
        if not grid.per_tensor and grid.scale.shape != (len(weight), *[1] * (weight.dim() - 1)):
            raise UnsupportedError("its weight's scale varies within an output.", "Use one scale for each output.")
        self.warn(
            "its weight's scale is no power of two, so hls4ml spends multipliers on it, and may differ by float noise.",
            "Use `power_of_two=True`.",
        )
        self.after.append(ByChannel(grid.scale, torch.zeros(len(weight)) if bias is None else bias[0]))
        self.bias = None
        steps = grid.steps(weight)
        return steps, _fixed_point(steps, Grid(scale=torch.ones(()), bits=grid.bits))


class LinearHandler(_MatrixHandler):
    handled_layer = (QuantLinear, nn.Linear)

    def prepare_for_export(self, site: Site) -> None:
        require_rank(site, 2)
        weight, grid = self._store(site)
        self.weight = Stored(weight.T, grid)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight())
        result: Tensor = self.after(y if self.bias is None else y + self.bias())
        return result


class ConvHandler(_MatrixHandler):
    """hls4ml ignores dilation, and has no groups but depthwise ones. Zeros in the weights stand in for both."""

    handled_layer = (QuantConv1d, QuantConv2d, nn.Conv1d, nn.Conv2d)

    def prepare_for_export(self, site: Site) -> None:
        layer = site.layer
        assert isinstance(layer, nn.Conv1d | nn.Conv2d)
        require_rank(site, layer.weight.dim())
        self.window = window = conv_window(site)
        if layer.padding_mode != "zeros" and any(window["pads"]):
            raise UnsupportedError(f"hls4ml cannot pad in the mode '{layer.padding_mode}'.", "Pad with zeros.")
        weight, grid = self._store(site)
        self.group = layer.groups if layer.groups == layer.in_channels == layer.out_channels else 1
        if self.group != layer.groups:
            blocks = torch.block_diag(*weight.flatten(1).chunk(layer.groups))
            weight = blocks.view(len(weight), layer.in_channels, *weight.shape[2:])
        sizes = [(size - 1) * gap + 1 for size, gap in zip(window["kernel_shape"], window["dilations"], strict=True)]
        spread = weight.new_zeros(*weight.shape[:2], *sizes)
        spread[tuple(slice(None, None, gap) for gap in (1, 1, *window["dilations"]))] = weight
        window.update(kernel_shape=sizes, dilations=[1] * len(sizes))
        self.weight = Stored(spread, grid)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y = conv(x, self.weight(), None if self.bias is None else self.bias(), group=self.group, **self.window)
        result: Tensor = self.after(y)
        return result


class AvgPoolHandler(ONNXBaseHandler):
    """A depthwise convolution: qonnx cannot turn AveragePool channels-last, and hls4ml misreads GlobalAveragePool."""

    handled_layer = (
        *(QuantAdaptiveAvgPool2d, QuantAvgPool2d, nn.AdaptiveAvgPool2d, nn.AvgPool2d),
        *torch_functions("adaptive_avg_pool2d avg_pool2d mean"),
    )

    def prepare_for_export(self, site: Site) -> None:
        require_rank(site, 4)
        is_mean = site.is_a(*torch_functions("mean"))
        if is_mean and not isinstance(site.operation, nn.Module):
            raise UnsupportedError("hls4ml averages only within a channel.", "Take the mean over height and width.")
        pool = nn.AvgPool2d((site.input_shapes[0][2], site.input_shapes[0][3])) if is_mean else Pool.ordinary(site)
        found = None if pool is None else Pool.divisors_of(site, pool).unique()
        if pool is None or found is None or len(found) > 1:
            cause = "its windows differ in size, and hls4ml has one divisor for all."
            raise UnsupportedError(cause, "Let the windows tile the input, or use `count_include_pad=True`.")
        whole = {"kernel_shape": [*site.input_shapes[0][2:]], "strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
        self.window = whole if is_mean else Kernel2dApplHandler.window(site, pool)
        share, is_exact = 1 / found.reshape(()), math.frexp(float(found))[0] == 0.5
        self.after = nn.Identity() if is_exact else Mul(share)
        step = share if is_exact else torch.ones(())
        weight = step.expand(site.input_shapes[0][1], 1, *self.window["kernel_shape"])
        self.weight = Stored(weight, Grid(scale=step, bits=1, signed=False))
        following = None if site.next is None else site.next.output_grid
        if not is_exact and not (following is not None and following.shift is not None):
            message = f"hls4ml cannot divide by {float(found):g} exactly, so a value on a rounding boundary may differ."
            self.warn(message, "Use windows whose size is a power of two, or `output_quant=Trunc(bits)`.")

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight = self.weight()
        y: Tensor = self.after(conv(x, weight, group=len(weight), **self.window))
        return y if y.shape == self.site.output_shape else y.flatten(1)
