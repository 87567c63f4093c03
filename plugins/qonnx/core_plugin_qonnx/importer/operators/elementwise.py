"""Activation functions and arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from core.nn import QuantEltwiseAdd, QuantScaleBias
from core_plugin_qonnx.importer.activations import as_value, operand
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.formats import compact
from core_plugin_qonnx.importer.operators.call import Call, Operand, converts
from core_plugin_qonnx.importer.operators.parameters import apply_weighted, by_channel, with_bias
from core_plugin_qonnx.importer.operators.shapes import channels_first
from core_plugin_qonnx.importer.values import Value, apply, is_turned, permute, reshape, stored, to_last

_UNARY: dict[str, Callable[[Call], nn.Module]] = {
    "Relu": lambda call: nn.ReLU(),
    "Sigmoid": lambda call: nn.Sigmoid(),
    "Tanh": lambda call: nn.Tanh(),
    "LeakyRelu": lambda call: nn.LeakyReLU(call.attribute("alpha", 0.01)),
    "Elu": lambda call: nn.ELU(call.attribute("alpha", 1.0)),
    "Celu": lambda call: nn.CELU(call.attribute("alpha", 1.0)),
    "Selu": lambda call: nn.SELU(),
    "Gelu": lambda call: nn.GELU(call.attribute("approximate", "none")),
    "HardSwish": lambda call: nn.Hardswish(),
    "Mish": lambda call: nn.Mish(),
    "Softplus": lambda call: nn.Softplus(),
    "Softsign": lambda call: nn.Softsign(),
}
_FUNCTIONS = ("Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sqrt")
_NO_BOUND = torch.finfo(torch.float32).max


def _unary(target: nn.Module | str, x: Value, **options: Any) -> Value:
    if is_turned(x):
        return permute(apply(target, x.inputs[0], **options), to_last(x.rank))
    return apply(target, x, **options)


@converts(*_UNARY, *_FUNCTIONS)
def _function(call: Call) -> Value:
    op = call.node.op
    return _unary(_UNARY[op](call) if op in _UNARY else op.lower(), call.value())


@converts("Identity", "Dropout")
def _identity(call: Call) -> list[Operand]:
    if call.optional(2) is not None and call.tensor(2, "mode").any():
        raise call.unsupported("it drops values even at inference.", "Export the model in eval mode.")
    return [call.operand(0), *[Constant(mask) for mask in call.expected[1:]]]


@converts("Cast", "CastLike")
def _cast(call: Call) -> Operand:
    if (dtype := call.expected[0].dtype) != call.operand(0).tensor.numpy().dtype:
        raise call.unsupported(f"it casts a tensor of the model to {dtype}.", "Export the model in float32 throughout.")
    return call.operand(0)


@converts("Clip")
def _clip(call: Call) -> Value:
    low, high = (
        torch.tensor(call.option(place, name, default)).item()
        for place, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return _clamp(call.value(), low, high)


def _clamp(x: Value, low: float, high: float) -> Value:
    if low == 0 and high >= _NO_BOUND:
        return _unary(nn.ReLU(), x)
    if -_NO_BOUND < low < high < _NO_BOUND:
        return _unary(nn.Hardtanh(low, high), x)
    bounds = {name: bound for name, bound in (("min", low), ("max", high)) if abs(bound) < _NO_BOUND}
    return _unary("clamp", x, **bounds) if bounds else x


@converts("HardSigmoid")
def _hard_sigmoid(call: Call) -> Value:
    alpha, beta = call.attribute("alpha", 0.2), call.attribute("beta", 0.5)
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return _unary(nn.Hardsigmoid(), call.value())
    return _clamp(apply("add", apply("mul", call.value(), stored(alpha)), stored(beta)), 0.0, 1.0)


@converts("PRelu")
def _prelu(call: Call) -> Value:
    x, slope = call.value(), call.operand(1)
    if turned := is_turned(x):
        x, slope = x.inputs[0], channels_first(slope, x.rank)
    vector = None
    if isinstance(slope, Constant) and slope.format is None:
        vector = slope if slope.array.size == 1 else by_channel(slope, x.shape, min(1, x.rank - 1))
    if vector is None:
        negative = apply("mul", apply("clamp", x, max=0.0), as_value(slope, trains=True))
        y = apply("add", apply(nn.ReLU(), x), negative)
    else:
        layer = nn.PReLU(vector.array.size)
        layer.weight = nn.Parameter(vector.tensor.flatten())
        y = apply(layer, x)
    return permute(y, to_last(y.rank)) if turned else y


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    x, layer = call.value(), nn.Softmax if call.node.op == "Softmax" else nn.LogSoftmax
    axis = call.attribute("axis", -1 if call.node.opset >= 13 else 1) % x.rank
    if call.node.opset >= 13 or axis == x.rank - 1:
        return apply(layer(axis), x)
    return reshape(apply(layer(axis), reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))), x.shape)


@converts("Add", "Sum", "Sub", "Mul", "Div", "Pow", "Max", "Min")
def _binary(call: Call) -> Operand:
    function = {"Sum": "add", "Max": "maximum", "Min": "minimum"}.get(call.node.op, call.node.op.lower())
    operands, shape = [call.operand(place) for place in range(len(call.inputs))], call.shape
    constants = [x for x in operands if isinstance(x, Constant)]
    if function == "mul" and len(constants) == 2:
        factor, weight = sorted(constants, key=lambda x: x.format is not None)
        if factor.format is None and (factor.array > 0).all() and weight.shape == shape:
            return weight.times(factor.tensor)
    return functools.reduce(functools.partial(_arithmetic, function), operands)


def _arithmetic(function: str, a: Operand, b: Operand) -> Value:
    """A constant joins the layer before it as a bias, or becomes a `QuantScaleBias`, where it can."""
    rank, values = max(a.rank, b.rank), [x for x in (a, b) if isinstance(x, Value)]
    if values and all(x.rank == rank for x in values) and any(map(is_turned, values)):
        turned = _arithmetic(function, channels_first(a, rank), channels_first(b, rank))
        return permute(turned, to_last(rank))
    if function in ("add", "mul", "maximum", "minimum") and isinstance(a, Constant):
        a, b = b, a
    if isinstance(a, Value) and isinstance(b, Constant) and (fused := _fused(function, a, b)):
        return fused
    if function == "add" and len(values) == 2:
        return apply(QuantEltwiseAdd(), *values)
    if function == "mul" and len(values) == 2:
        for x, gate in (values, values[::-1]):
            if type(gate.target) is nn.Sigmoid and gate.inputs == (x,):
                return apply(nn.SiLU(), x)
    if function in ("maximum", "minimum"):
        return apply(function, as_value(a), as_value(b))
    return apply(function, _beside(a, b), _beside(b, a))


def _fused(function: str, x: Value, constant: Constant) -> Value | None:
    if function == "add":
        return with_bias(x, constant)
    if function == "mul" and constant.format is not None and x.rank > 1:
        weight = by_channel(constant, x.shape, 1)
        return None if weight is None else apply_weighted(QuantScaleBias(x.shape[1], bias=False), x, weight)
    if function in ("maximum", "minimum") and constant.format is None and constant.shape in ((), (1,)) and x.rank:
        bound = float(constant.tensor)
        return _clamp(x, bound, math.inf) if function == "maximum" else _clamp(x, -math.inf, bound)
    return None


def _beside(x: Operand, other: Operand) -> Value:
    """A constant that is one number throughout becomes that number, if the other operand gives the shape."""
    is_plain = isinstance(x, Constant) and x.format is None and not compact(x.tensor).dim()
    return (
        operand(x.tensor) if is_plain and torch.broadcast_shapes(x.shape, other.shape) == other.shape else as_value(x)
    )
