"""Runs the Q/DQ form. A layer of the DPU reaches from DequantizeLinear nodes to the next QuantizeLinear."""

import math
from typing import Any

import numpy as np
import onnx

from core import UnsupportedError
from core_plugin_pyxir.simulator.host import REMEDY, attributes_of, entered, on_the_cpu, readers_in, real
from core_plugin_pyxir.simulator.operators import OPERATORS, Fixed, Illegal, leaky, reciprocal, relu6, to_position

_AVERAGES = ("AveragePool", "GlobalAveragePool")
_NEUTRAL = {"auto_pad": b"NOTSET", "ceil_mode": 0, "storage_order": 0, "alpha": 1.0, "beta": 1.0, "transA": 0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Conv": {"strides": (1, 1), "dilations": (1, 1), "group": 1},
    "MaxPool": {"strides": (1, 1)},
}


def run(model: onnx.ModelProto, constants: dict[str, np.ndarray], feeds: dict[str, Any]) -> dict[str, np.ndarray]:
    execution = _Execution(model, constants | feeds)
    for node in sorted(model.graph.node, key=lambda node: node.op_type != "Constant"):
        try:
            execution.step(node)
        except Illegal as error:
            raise UnsupportedError(f"its {node.op_type} {error}.", REMEDY, node.output[0]) from None
    return {name: real(x) for name, x in execution.values.items() if name not in execution.constant_names}


class _Execution:
    """One run of a file.

    Attributes:
        values: The tensors so far: `Fixed` after a DequantizeLinear, and arrays elsewhere.
        constant_names: The tensors that do not depend on the inputs.
    """

    def __init__(self, model: onnx.ModelProto, values: dict[str, Any]) -> None:
        self.values, self.constant_names = values, {tensor.name for tensor in model.graph.initializer}
        self._model, self._readers = model, readers_in(model.graph)
        self._outputs = {value.name for value in model.graph.output}
        self._done: set[str] = set()  # the results of the nodes that were computed as part of a layer

    def step(self, node: onnx.NodeProto) -> None:
        if node.output[0] in self._done:
            return
        given: list[Any] = [self.values[name] if name else None for name in node.input]
        if node.op_type == "QuantizeLinear":
            self.values[node.output[0]] = entered(given[0], self._position(node)).codes.astype("int8")
        elif node.op_type == "DequantizeLinear":
            if given[0].dtype != "int8":
                raise Illegal(f"reads {given[0].dtype}, and the DPU has only int8")
            self.values[node.output[0]] = Fixed(given[0].astype("int64"), self._position(node))
            self.constant_names.update(node.output if node.input[0] in self.constant_names else ())
        elif self._is_the_dpus(node, given):
            self._layer(node, given)
        else:
            self.values.update(zip(node.output, on_the_cpu(self._model, node, given), strict=True))

    def _is_the_dpus(self, node: onnx.NodeProto, given: list[Any]) -> bool:
        """An average without the DPU's factor is an exact one, and so the CPU's."""
        is_on_codes = bool(given) and all(isinstance(x, Fixed) and not x.is_sum for x in given)
        if node.op_type in ("Conv", "Gemm") and not is_on_codes:
            raise Illegal("has an operand that no DequantizeLinear gives")
        has_factor = node.op_type not in _AVERAGES or self._next(node, "Mul") is not None
        return node.op_type in OPERATORS and is_on_codes and has_factor

    def _layer(self, node: onnx.NodeProto, given: list[Fixed]) -> None:
        attributes = {name: x for name, x in attributes_of(node).items() if _NEUTRAL.get(name) != x}
        attributes = _DEFAULTS.get(node.op_type, {}) | attributes
        factor = self._next(node, "Mul") if node.op_type in _AVERAGES else None
        activation = self._next(factor or node, "Relu", "Clip", "LeakyRelu")
        rounding = self._next(activation or factor or node, "QuantizeLinear")
        if node.op_type == "Gemm" and (rounding is None or not self._is_fused(activation)):
            self.values[node.output[0]] = _computed(node, given, None, attributes)
            return
        if rounding is None or not self._is_fused(activation):
            raise Illegal("has a result that is not rounded, at once or after an activation of the DPU")
        if factor is not None:
            self._check_factor(factor, attributes.get("kernel_shape", given[0].codes.shape[2:]))
        position = self._position(rounding)
        result = _activated(_computed(node, given, position, attributes), activation, position)
        self.values[rounding.output[0]] = result.codes.astype("int8")
        self._done.update(each.output[0] for each in (factor, activation, rounding) if each is not None)

    def _next(self, node: onnx.NodeProto, *op_types: str) -> onnx.NodeProto | None:
        """The node's one reader, if it is of such a type."""
        readers = self._readers[node.output[0]]
        is_alone = len(readers) == 1 and node.output[0] not in self._outputs
        return readers[0] if is_alone and readers[0].op_type in op_types else None

    def _is_fused(self, activation: onnx.NodeProto | None) -> bool:
        if activation is None or activation.op_type == "Relu":
            return True
        if activation.op_type == "Clip":
            return [self.values.get(name) for name in activation.input[1:]] == [0, 6]
        return attributes_of(activation).get("alpha") == 26 / 256

    def _check_factor(self, mul: onnx.NodeProto, kernel: Any) -> None:
        found, wanted = self.values.get(mul.input[1]), float(reciprocal(*kernel) * math.prod(kernel))
        if not isinstance(found, np.ndarray) or found.size != 1 or found.item() != wanted:
            raise Illegal(f"is multiplied by {found}, and the DPU's mean by {wanted}")

    def _position(self, node: onnx.NodeProto) -> int:
        scale, zero_point = (self.values.get(name) for name in [*node.input, ""][1:3])
        if zero_point is None or zero_point.dtype != "int8" or zero_point.any():
            raise Illegal("is not on a grid of int8 with the zero point 0")
        if scale is None or scale.size != 1 or math.frexp(scale.item())[0] != 0.5:
            raise Illegal("does not have one scale that is a power of two")
        return 1 - math.frexp(scale.item())[1]


def _computed(node: onnx.NodeProto, given: list[Fixed], output: int | None, attributes: dict[str, Any]) -> Fixed:
    if node.op_type == "Conv":
        attributes = {"kernel_shape": given[1].codes.shape[2:]} | attributes
    elif unknown := attributes.keys() & _NEUTRAL.keys():
        raise Illegal(f"has {' and '.join(sorted(unknown))}, which the simulator does not follow")
    return OPERATORS[node.op_type](*given, output=output, **attributes)


def _activated(x: Fixed, activation: onnx.NodeProto | None, position: int) -> Fixed:
    """Rounds once. A ReLU and a ReLU6 give the same after the rounding as before it."""
    if activation is not None and activation.op_type == "LeakyRelu":
        if not x.is_sum:
            raise Illegal("has a leaky ReLU, which the DPU applies only to a convolution's sums")
        return to_position(leaky(x), position)
    y = to_position(x, position)
    if activation is None:
        return y
    return relu6(y) if activation.op_type == "Clip" else OPERATORS["Relu"](y, output=position)
