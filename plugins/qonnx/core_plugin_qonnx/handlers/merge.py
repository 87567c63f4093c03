"""Add and cat."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantCat, QuantEltwiseAdd


class AddHandler(ONNXBaseHandler):
    handled_layer = QuantEltwiseAdd

    def prepare_for_export(self, site: Site) -> None:
        pass

    def symbolic_execution(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class CatHandler(ONNXBaseHandler):
    handled_layer = QuantCat

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, QuantCat)
        self.dim = site.layer.dim

    def symbolic_execution(self, tensors: Sequence[Tensor], dim: int | None = None) -> Tensor:
        return torch.cat(list(tensors), self.dim if dim is None else dim)
