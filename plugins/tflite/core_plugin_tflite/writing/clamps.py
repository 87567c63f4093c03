"""Keeps codes within a range: by a fused activation where that is exact, and else by an operator."""

import math

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from core import Grid
from core_plugin_tflite.formats import HIGHEST, LOWEST, Int8, Operand
from core_plugin_tflite.writing.builder import Builder
from core_plugin_tflite.writing.graph import Tensor
from core_plugin_tflite.writing.layout import Value

_FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "ADD", "MUL")
_ACTIVATIONS = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1", (0, math.inf): "RELU"}
_NEAR_A_TIE = 1e-3  # of a step. The runtimes differ in how they round a bound


def activated(builder: Builder, x: Value, operation: nn.Module, grid: Grid | None) -> Value:
    """A ReLU or a Hardtanh that keeps the grid of `x`. Only a ReLU does without `grid`."""
    low, high = (operation.min_val, operation.max_val) if isinstance(operation, nn.Hardtanh) else (0, math.inf)
    for ends in (low, high), (low, math.inf):
        if ends in _ACTIVATIONS and _fuses(builder, x, ends):
            break
    return clamped(builder, x, 0, math.inf) if grid is None else between(builder, x, grid, low, high)


def between(builder: Builder, x: Value, grid: Grid, low: float = -math.inf, high: float = math.inf) -> Value:
    """The bounds are real values, which `grid` rounds."""
    return clamped(builder, x, *(grid.steps(torch.tensor(float(end))).item() for end in (low, high)))


def clamped(builder: Builder, x: Value, low: float, high: float) -> Value:
    """The bounds are in steps."""
    tensor, form = x.tensor, x.tensor.form
    if low + form.zero_point > tensor.codes[0]:
        tensor = builder.add("MAXIMUM", [tensor, _bound(builder, low, form)]) if low else builder.add("RELU", [tensor])
        tensor.codes = int(low) + form.zero_point, tensor.codes[1]
    if high + form.zero_point < tensor.codes[1]:
        tensor = builder.add("MINIMUM", [tensor, _bound(builder, high, form)])
        tensor.codes = tensor.codes[0], int(high) + form.zero_point
    return x if tensor is x.tensor else x.on(tensor)


def _bound(builder: Builder, steps: float, form: Int8) -> Tensor:
    return builder.constant(Operand(torch.tensor([int(steps)]), form)).tensor


def _fuses(builder: Builder, x: Value, ends: tuple[float, float]) -> bool:
    tensor, operator = x.tensor, x.tensor.producer
    if not x.is_private or operator is None or operator.name not in _FUSING or operator.options.fusedActivationFunction:
        return False
    low, high = (min(max(end / tensor.form.scale + tensor.form.zero_point, LOWEST), HIGHEST) for end in ends)
    if any(abs(code % 1 - 0.5) < _NEAR_A_TIE for code in (low, high)):
        return False
    operator.options.fusedActivationFunction = getattr(schema.ActivationFunctionType, _ACTIVATIONS[ends])  # type: ignore[index]
    tensor.codes = round(low), round(high)
    builder.changes(tensor)
    return True
