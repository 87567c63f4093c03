"""Layers with weights."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid
from core.backend import Site
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, conv_transpose, matmul, torch_pads
from core.nn import (
    HadamardClassifier,
    QuantConv1d,
    QuantConv2d,
    QuantConvTranspose1d,
    QuantConvTranspose2d,
    QuantLinear,
    QuantScaleBias,
)
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.nodes import Mul, Stored

Quantized = QuantConv1d | QuantConv2d | QuantConvTranspose1d | QuantConvTranspose2d | QuantLinear | QuantScaleBias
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


class ConvTransposeHandler(ONNXBaseHandler):
    handled_layer = (QuantConvTranspose1d, QuantConvTranspose2d)

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        self.window, self.group, bias = conv_window(site), site.layer.groups, bias_of(site)
        self.weight = Stored(*weight_of(site))
        self.bias = None if bias is None else Stored(*bias)

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.dim() == len(self.window["strides"]) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        bias = None if self.bias is None else self.bias()
        return conv_transpose(x, self.weight(), bias, group=self.group, **self.window)


class ScaleBiasHandler(ONNXBaseHandler):
    handled_layer = QuantScaleBias

    def prepare_for_export(self, site: Site) -> None:
        rank, bias = len(site.input_shapes[0]), bias_of(site)
        self.weight = _by_channel(*weight_of(site), rank)
        self.bias = None if bias is None else _by_channel(*bias, rank)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y: Tensor = x * self.weight()
        return y if self.bias is None else y + self.bias()


class HadamardHandler(ONNXBaseHandler):
    handled_layer = HadamardClassifier

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, HadamardClassifier)
        self.weight = Stored(site.layer.weight.T, Grid(scale=torch.ones(()), bits=1, kind="binary"))
        self.scale = Mul(site.layer.scale)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        squares = (x * x).sum(-1, keepdim=True)
        result: Tensor = self.scale(matmul(x, self.weight()) / torch.where(squares > 0, squares, 1.0).sqrt())
        return result


def _by_channel(values: Tensor, grid: Grid | None, rank: int) -> Stored:
    shape = (-1, *[1] * (rank - 2))
    if grid is not None:
        zero_point = None if grid.zero_point is None else grid.zero_point.reshape(shape)
        grid = attrs.evolve(grid, scale=grid.scale.reshape(shape), zero_point=zero_point)
    return Stored(values.reshape(shape), grid)


def conv_window(site: Site) -> dict[str, Any]:
    is_1d = isinstance(site.layer, nn.Conv1d | nn.ConvTranspose1d)
    return (Kernel1dApplHandler if is_1d else Kernel2dApplHandler).window(site)


def _transposed(constant: Tensor) -> Tensor:
    return constant if constant.dim() == 0 else constant.reshape(*[1] * (2 - constant.dim()), *constant.shape).T
