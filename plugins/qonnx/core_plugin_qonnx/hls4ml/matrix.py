"""Linear layers and convolutions."""

import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.backend.onnx.ops import conv, matmul
from core.nn import QuantConv1d, QuantConv2d, QuantLinear
from core_plugin_qonnx.handlers.matrix import conv_window, parts_of
from core_plugin_qonnx.hls4ml.sites import require_rank
from core_plugin_qonnx.nodes import ByChannel, Stored, plain_grid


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
            remedy = "Use one scale for each output, as `Int(bits, per_channel=True)` has, or `power_of_two=True`."
            raise UnsupportedError("its weight's scale varies within an output.", remedy)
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
    grid_kinds = ("int", "binary", "wrapping")

    def prepare_for_export(self, site: Site) -> None:
        require_rank(site, 2, remedy="Flatten its input to 2 dimensions, or use a convolution with `kernel_size=1`.")
        weight, grid = self._store(site)
        self.weight = Stored(weight.T, grid)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight())
        result: Tensor = self.after(y if self.bias is None else y + self.bias())
        return result


class ConvHandler(_MatrixHandler):
    """hls4ml ignores dilation, and has no groups but depthwise ones. Zeros in the weights stand in for both."""

    handled_layer = (QuantConv1d, QuantConv2d, nn.Conv1d, nn.Conv2d)
    grid_kinds = ("int", "binary", "wrapping")

    def prepare_for_export(self, site: Site) -> None:
        layer = site.layer
        assert isinstance(layer, nn.Conv1d | nn.Conv2d)
        require_rank(site, layer.weight.dim())
        self.window = window = conv_window(site)
        if layer.padding_mode != "zeros" and any(window["pads"]):
            cause = f"hls4ml cannot pad in the mode '{layer.padding_mode}'."
            raise UnsupportedError(cause, "Use `padding_mode='zeros'`.")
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
