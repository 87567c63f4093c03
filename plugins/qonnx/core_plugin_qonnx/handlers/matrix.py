"""Linear layers and convolutions."""

from typing import Any

import attrs
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid
from core.backend import Site
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, matmul, torch_pads
from core.nn import QuantConv1d, QuantConv2d, QuantLinear
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.nodes import Stored

Quantized = QuantConv1d | QuantConv2d | QuantLinear
OnGrid = tuple[Tensor, Grid | None]


def weight_of(site: Site) -> OnGrid:
    layer: Any = site.layer
    if not isinstance(layer, Quantized) or layer.weight_quant is None:
        return layer.weight.detach(), None
    weight = layer.quant_weight(site.input_grids[0])
    return weight.value.detach(), weight.grid


def bias_of(site: Site) -> OnGrid | None:
    layer: Any = site.layer
    if layer.bias is None:
        return None
    if not isinstance(layer, Quantized) or layer.bias_quant is None:
        return layer.bias.detach(), None
    bias = layer.quant_bias(site.input_grids[0])
    zero_point = bias.grid.zero_point
    flat = {"scale": bias.scale.flatten(), "zero_point": None if zero_point is None else zero_point.flatten()}
    return bias.value.detach(), attrs.evolve(bias.grid, **flat)  # type: ignore[arg-type]


class LinearHandler(ONNXBaseHandler):
    """MatMul and Add, for torch's own layer too: qonnx's tools fail on a Gemm without a bias."""

    handled_layer = (QuantLinear, nn.Linear)

    def prepare_for_export(self, site: Site) -> None:
        (weight, grid), bias = weight_of(site), bias_of(site)
        if grid is not None:
            finn_notes.warn(self, finn_notes.on_weights(site, grid, is_padded=False))
            zero_point = None if grid.zero_point is None else _transposed(grid.zero_point)
            grid = attrs.evolve(grid, scale=_transposed(grid.scale), zero_point=zero_point)
        self.weight = Stored(weight.T, grid)
        self.bias = None if bias is None else Stored(*bias)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight())
        return y if self.bias is None else y + self.bias()


class ConvHandler(ONNXBaseHandler):
    handled_layer = (QuantConv1d, QuantConv2d, nn.Conv1d, nn.Conv2d)

    def prepare_for_export(self, site: Site) -> None:
        layer, (weight, grid), bias = site.layer, weight_of(site), bias_of(site)
        assert isinstance(layer, nn.Conv1d | nn.Conv2d)
        self.window = conv_window(site)
        self.mode, self.group = layer.padding_mode, layer.groups
        self.weight = Stored(weight, grid)
        self.bias = None if bias is None else Stored(*bias)
        if grid is not None:
            finn_notes.warn(self, finn_notes.on_weights(site, grid, any(self.window["pads"])))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        window = self.window
        if x.dim() == len(window["strides"]) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if self.mode != "zeros":
            x, window = F.pad(x, torch_pads(window["pads"]), self.mode), window | {"pads": [0] * len(window["pads"])}
        return conv(x, self.weight(), None if self.bias is None else self.bias(), group=self.group, **window)


def conv_window(site: Site) -> dict[str, Any]:
    return (Kernel1dApplHandler if isinstance(site.layer, nn.Conv1d) else Kernel2dApplHandler).window(site)


def _transposed(constant: Tensor) -> Tensor:
    return constant if constant.dim() == 0 else constant.reshape(*[1] * (2 - constant.dim()), *constant.shape).T
