"""Layers with weights for which ONNX Runtime has no integer kernel. The weights are integers all the same."""

from typing import Any

import torch
from torch import Tensor

from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.backend.onnx.ops import conv_transpose
from core.nn import (
    HadamardClassifier,
    QuantConvTranspose1d,
    QuantConvTranspose2d,
    QuantConvTranspose3d,
    QuantEmbedding,
    QuantScaleBias,
)
from core_plugin_standard.handlers.matrix import GEOMETRIES
from core_plugin_standard.placeholders import gather, gemm
from core_plugin_standard.storage import GRID_KINDS, Constant, Floats, Scaled, stored_weight


class _FloatHandler(ONNXBaseHandler):
    def _store(self, site: Site, axis: int) -> None:
        """`axis` is the weight's dimension along which its scale may vary."""
        layer: Any = site.layer
        self.bias = None if site.bias is None else Floats(site.bias.data)
        is_float = layer.weight_quant is None
        self.weight = Floats(layer.weight) if is_float else stored_weight(layer.weight, site.weight.grid, True, axis)


class ConvTransposeHandler(_FloatHandler):
    handled_layer = (QuantConvTranspose1d, QuantConvTranspose2d, QuantConvTranspose3d)
    gives_way_for = (QuantConvTranspose3d,)
    grid_kinds = GRID_KINDS

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        geometry = GEOMETRIES[site.weight.dim() - 3]
        self.window, self.group = geometry.window(site), site.layer.groups
        self._store(site, axis=0 if site.layer.weight.shape[1] == 1 else 1)
        self._warn_of_float()

    def _warn_of_float(self) -> None:
        message = "it runs in float, as ONNX Runtime has no integer kernel for a transposed convolution."
        self.warn(message, "Accept that, or use QuantUpsample and a convolution.")

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.dim() == len(self.window["strides"]) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        bias = None if self.bias is None else self.bias()
        return conv_transpose(x, self.weight(), bias, group=self.group, **self.window)


class ScaleBiasHandler(_FloatHandler):
    handled_layer = QuantScaleBias
    grid_kinds = GRID_KINDS

    def prepare_for_export(self, site: Site) -> None:
        self._store(site, axis=0)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.dim() - 2))
        y: Tensor = x * self.weight().reshape(shape)
        return y if self.bias is None else y + self.bias().reshape(shape)


class EmbeddingHandler(ONNXBaseHandler):
    """Only the rows that it looks up become floats."""

    handled_layer = QuantEmbedding
    gives_way_for = (QuantEmbedding,)
    grid_kinds = GRID_KINDS

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, QuantEmbedding)
        if site.layer.max_norm is not None:
            self.error("its `max_norm` changes the table at each call.", "Renormalize the rows, and set it to None.")
        if site.layer.weight_quant is not None and not site.weight.grid.is_integer:
            self.error(f"ONNX Runtime looks up no rows of {site.weight.grid.name}.", "Use `Int(8, per_channel=True)`.")
        self.table = Floats(site.layer.weight) if site.layer.weight_quant is None else Scaled(site.weight)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        return self.table(x) if isinstance(self.table, Scaled) else gather(self.table(), x, axis=0)


class HadamardHandler(ONNXBaseHandler):
    handled_layer = HadamardClassifier
    grid_kinds = GRID_KINDS

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, HadamardClassifier)
        self.weight, self.scale = Constant(site.layer.weight, torch.ones(()), 0, torch.int8), Floats(site.layer.scale)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        sums = gemm(x.reshape(-1, x.shape[-1]), self.weight(), transB=1).reshape(*x.shape[:-1], len(self.weight.codes))
        squares = (x * x).sum(-1, keepdim=True)
        result: Tensor = sums / torch.where(squares > 0, squares, 1.0).sqrt() * self.scale()
        return result
