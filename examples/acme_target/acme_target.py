"""Acme's chip rounds to symmetric integers, and has one operator for linear layers."""

import torch

from core.backend import Recipe, hookimpl, placeholder
from core.backend.onnx import ONNXBaseHandler, ONNXBaseManager
from core.nn import QuantIdentity, QuantLinear, QuantReLU


@placeholder("acme::Snap")
def snap(x, scale, *, low, high):
    return torch.round(x / scale).clamp(low, high) * scale


@placeholder("acme::Dense")
def dense(x, weight, bias=None):
    return torch.nn.functional.linear(x, weight, bias)


class SnapHandler(ONNXBaseHandler):
    handled_layer = QuantIdentity, QuantReLU

    def prepare_for_export(self, site):
        self.layer, self.grid = site.layer, site.output_grid
        grid = self.grid
        if not site.quantizes or (grid.kind, grid.rounding) != ("int", "half_even") or grid.zero_point is not None:
            self.error("Acme has only symmetric integers, rounded to even.", "Use `Int` with its default options.")

    def symbolic_execution(self, x):
        return snap(self.layer.activate(x), self.grid.scale, low=self.grid.min_code, high=self.grid.max_code)


class DenseHandler(ONNXBaseHandler):
    handled_layer = QuantLinear

    def prepare_for_export(self, site):
        self.register_buffer("weight", site.weight.data)
        self.register_buffer("bias", None if site.bias is None else site.bias.data)

    def symbolic_execution(self, x):
        return dense(x, self.weight, self.bias)


class AcmeManager(ONNXBaseManager):
    name = "acme"
    handlers = (SnapHandler, DenseHandler)
    placeholders = (snap, dense)
    recipe = Recipe()


@hookimpl
def core_managers():
    return [AcmeManager]
