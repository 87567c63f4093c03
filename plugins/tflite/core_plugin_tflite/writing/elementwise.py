"""Activations, quantizers, softmax, sums and products."""

from collections.abc import Sequence
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from core import UnsupportedError
from core_plugin_tflite.arithmetic import fixed_form
from core_plugin_tflite.formats import Int8, Operand, float32
from core_plugin_tflite.operations import is_call, is_rectifier
from core_plugin_tflite.writing import clamps
from core_plugin_tflite.writing.builder import Builder, next_grid
from core_plugin_tflite.writing.layout import Value, channels_last

_MOST_DIMS = 4


def moved(builder: Builder, x: Value, form: Int8) -> Value:
    return x if x.tensor.form == form else x.on(builder.add("QUANTIZE", [x.tensor], form=form))


def identity(builder: Builder, x: Value) -> Value:
    site = builder.site
    return moved(builder, x, Int8.of(builder.target())) if site.quantizes or site.arithmetic else x


def clamp(builder: Builder, x: Value) -> Value:
    site, operation = builder.site, builder.site.operation
    keeps_grid = not site.quantizes and site.arithmetic is None and isinstance(operation, nn.ReLU)
    if keeps_grid or (isinstance(operation, nn.ReLU) and next_grid(site) is None):
        return clamps.activated(builder, x, operation, None)
    form = Int8.of(grid := builder.target())
    if is_rectifier(operation) and x.tensor.form != form:
        x = x.on(builder.add("RELU", [x.tensor], form=form))
        x.tensor.codes = form.zero_point, x.tensor.codes[1]
    return clamps.activated(builder, moved(builder, x, form), operation, grid)


def leaky_relu(builder: Builder, x: Value) -> Value:
    if (slope := builder.site.operation.negative_slope) < 0:
        raise UnsupportedError("its slope is negative.", "Use `nn.PReLU`, whose operator takes either sign.")
    options = schema.LeakyReluOptionsT(slope)
    return x.on(builder.add("LEAKY_RELU", [x.tensor], form=Int8.of(builder.target()), options=options))


def prelu(builder: Builder, x: Value) -> Value:
    slopes, order = builder.constant(Operand.constant(builder.site.operation.weight)), channels_last(len(x.shape))
    result = builder.add("PRELU", [builder.arranged(x, order), slopes.tensor], form=Int8.of(builder.target()))
    return Value.of(result, x.shape, order, x.is_image)


def hardswish(builder: Builder, x: Value) -> Value:
    form = Int8.of(builder.target())
    builder.require_scales(x.tensor.form.scale / form.scale < 127.99, "its output's steps are too fine")
    return x.on(builder.add("HARD_SWISH", [x.tensor], form=form))


def hardsigmoid(builder: Builder, x: Value) -> Value:
    """The product changes no code."""
    form = Int8.of(grid := builder.target())
    sixfold = Int8(float32(6 * form.scale), form.zero_point)
    x = _with_number(builder, "MUL", _with_number(builder, "ADD", x, 3, sixfold), 1 / 6, form)
    return clamps.between(builder, x, grid, 0, 1)


def table(builder: Builder, x: Value) -> Value:
    operation = builder.site.operation
    name = "TANH" if isinstance(operation, nn.Tanh) else "LOGISTIC"
    return moved(builder, x.on(builder.add(name, [x.tensor], form=fixed_form(operation))), Int8.of(builder.target()))


def softmax(builder: Builder, x: Value) -> Value:
    operation, most = builder.site.operation, builder.runtime.most_classes
    if operation.dim is None:
        raise UnsupportedError("it has no `dim`.", "Say along which dimension it works, as `nn.Softmax(dim=1)`.")
    dim = operation.dim % len(x.shape)
    if most is not None and x.shape[dim] > most:
        cause = f"it has {x.shape[dim]} classes, and {builder.runtime.name} can abort on more than {most}."
        raise UnsupportedError(cause, "Leave the softmax out. The largest logit is the same class.")
    order = [*[each for each in x.order if each != dim], dim]
    options = schema.SoftmaxOptionsT(beta=1.0)
    result = builder.add("SOFTMAX", [builder.arranged(x, order)], form=fixed_form(operation), options=options)
    return moved(builder, Value.of(result, x.shape, order, x.is_image), Int8.of(builder.target()))


def with_number(builder: Builder, x: Value) -> Value:
    operation = builder.site.operation
    name = "ADD" if is_call(operation, torch.add) else "MUL"
    return _with_number(builder, name, x, operation.keywords["other"], Int8.of(builder.target()))


def add(builder: Builder, *operands: Value) -> Value:
    return _binary(builder, "ADD", operands)


def multiply(builder: Builder, *operands: Value) -> Value:
    return _binary(builder, "MUL", operands)


def _with_number(builder: Builder, name: str, x: Value, number: float, form: Int8) -> Value:
    other = builder.reshaped(builder.constant(Operand.constant(number)).tensor, [1] * len(x.tensor.shape))
    return x.on(_operator(builder, name, [x.tensor, other], x.tensor.shape, form))


def _binary(builder: Builder, name: str, operands: Sequence[Value]) -> Value:
    form, shape = Int8.of(builder.target()), builder.site.output_shape or ()
    a, b = operands
    if a.tensor.size == b.tensor.size and torch.equal(a.index, b.index):
        return a.on(_operator(builder, name, [a.tensor, builder.reshaped(b.tensor, a.tensor.shape)], None, form))
    if len(shape) > _MOST_DIMS:
        raise UnsupportedError(f"it has more than {_MOST_DIMS} dimensions.", "Flatten some of them first.")
    operands = [x.without_repeats(len(shape)) for x in operands]
    leader = max(operands, key=lambda x: (x.tensor.data is None, x.index.numel(), x.is_image))
    order, dense = leader.order, torch.broadcast_shapes(*[x.shape for x in operands])
    ones = (1,) * (len(leader.tensor.shape) - len(shape))
    tensors = [builder.arranged(x, order, ones + x.shape_in(order)) for x in operands]
    result = _operator(builder, name, tensors, ones + tuple(dense[dim] for dim in order), form)
    return Value(result, Value.of(result, dense, order).index.expand(shape), leader.is_image)


def _operator(builder: Builder, name: str, inputs: Any, shape: Sequence[int] | None, form: Int8) -> Any:
    a, b = (x.form.scale for x in inputs)
    fits = max(a, b) / form.scale < 2**18 if name == "ADD" else a * b / form.scale < 2**14
    builder.require_scales(fits, "its output's steps are too fine")
    return builder.add(name, inputs, shape, form, schema.AddOptionsT() if name == "ADD" else schema.MulOptionsT())
