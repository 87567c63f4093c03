"""Layers with weights."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, QuantTensor
from core import nn as qnn
from core.backend import Site
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, Kernel3dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, conv_transpose, matmul, torch_pads
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.nodes import Mul, Stored


def parts_of(constant: Tensor | QuantTensor) -> tuple[Tensor, Grid | None]:
    """The real values of a site's weight or bias, and their grid."""
    return constant.data, constant.grid if isinstance(constant, QuantTensor) else None


def _stored(constant: Any, arrange: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
    """None for no bias. `arrange` gives the values, the scales and the zero points their shapes in the file."""
    if constant is None:
        return None
    values, grid = parts_of(constant)
    if grid is not None:
        zero_point = None if grid.zero_point is None else arrange(grid.zero_point)
        grid = attrs.evolve(grid, scale=arrange(grid.scale), zero_point=zero_point)
    return Stored(arrange(values), grid)


class LinearHandler(ONNXBaseHandler):
    """MatMul and Add, for torch's own layer too: qonnx's tools fail on a Gemm without a bias."""

    handled_layer = (qnn.QuantLinear, nn.Linear)
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        self.weight, self.bias = _stored(site.weight, _transposed), _stored(site.bias, torch.flatten)
        finn_notes.warn(self, finn_notes.on_weights(site, is_padded=False))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y = matmul(x, self.weight())
        return y if self.bias is None else y + self.bias()


class ConvHandler(ONNXBaseHandler):
    handled_layer = (
        qnn.QuantConv1d,
        qnn.QuantConv2d,
        nn.Conv1d,
        nn.Conv2d,
        qnn.QuantConvTranspose1d,
        qnn.QuantConvTranspose2d,
        qnn.QuantConv3d,
        qnn.QuantConvTranspose3d,
    )
    gives_way_for = (qnn.QuantConv3d, qnn.QuantConvTranspose3d)
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        layer: Any = site.layer
        self.window, self.mode, self.group = conv_window(site), layer.padding_mode, layer.groups
        self.weight, self.bias = _stored(site.weight), _stored(site.bias, torch.flatten)
        if not layer.transposed:
            finn_notes.warn(self, finn_notes.on_weights(site, any(self.window["pads"])))

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        window = self.window
        if x.dim() == len(window["strides"]) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if self.mode != "zeros":
            x, window = F.pad(x, torch_pads(window["pads"]), self.mode), window | {"pads": [0] * len(window["pads"])}
        node = conv_transpose if "output_padding" in window else conv
        return node(x, self.weight(), None if self.bias is None else self.bias(), group=self.group, **window)


class ScaleBiasHandler(ONNXBaseHandler):
    handled_layer = qnn.QuantScaleBias
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        shape = (-1, *[1] * (len(site.input_shapes[0]) - 2))
        self.weight, self.bias = (_stored(each, lambda x: x.reshape(shape)) for each in (site.weight, site.bias))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        y: Tensor = x * self.weight()
        return y if self.bias is None else y + self.bias()


class EmbeddingHandler(ONNXBaseHandler):
    handled_layer = qnn.QuantEmbedding
    gives_way_for = (qnn.QuantEmbedding,)
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, qnn.QuantEmbedding)
        if site.layer.max_norm is not None:
            self.error("its `max_norm` changes the table at each call.", "Renormalize the rows, and set it to None.")
        self.weight = _stored(site.weight)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.weight())


class HadamardHandler(ONNXBaseHandler):
    handled_layer = qnn.HadamardClassifier
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, qnn.HadamardClassifier)
        self.weight = _stored(site.weight, _transposed)
        self.scale = Mul(site.layer.scale)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        squares = (x * x).sum(-1, keepdim=True)
        result: Tensor = self.scale(matmul(x, self.weight()) / torch.where(squares > 0, squares, 1.0).sqrt())
        return result


def conv_window(site: Site) -> dict[str, Any]:
    return (Kernel1dApplHandler, Kernel2dApplHandler, Kernel3dApplHandler)[site.weight.dim() - 3].window(site)


def _transposed(constant: Tensor) -> Tensor:
    return constant if constant.dim() == 0 else constant.reshape(*[1] * (2 - constant.dim()), *constant.shape).T
