"""Looks at, and adds to, a graph in QDQ form."""

from typing import Any

import numpy as np
import onnx_ir as ir

Q, DQ = "QuantizeLinear", "DequantizeLinear"
CLAMPS = {"Relu", "Clip"}
# Each output element is one of the input's, so these give the same codes before a quantizer as after it.
SELECTIONS = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def source(node: ir.Node, index: int = 0) -> ir.Node | None:
    value = operand(node, index)
    return None if value is None else value.producer()


def constant(node: ir.Node, index: int) -> np.ndarray | None:
    value = operand(node, index)
    return None if value is None or value.const_value is None else value.const_value.numpy()


def only_reader(node: ir.Node) -> ir.Node | None:
    uses = [use for value in node.outputs for use in value.uses()]
    is_output = any(value.is_graph_output() for value in node.outputs)
    return uses[0].node if len(uses) == 1 and uses[0].idx == 0 and not is_output else None


def code_type(node: ir.Node | None) -> str | None:
    """The integer type of a DequantizeLinear node."""
    zero_point = constant(node, 2) if node is not None and node.op_type == DQ else None
    return None if zero_point is None else zero_point.dtype.name


def has_integer_operands(node: ir.Node) -> bool:
    """Whether this is a Conv or a Gemm that one of ONNX Runtime's integer kernels computes exactly."""
    weight = source(node, 1)
    if node.op_type not in ("Conv", "Gemm") or weight is None or constant(weight, 0) is None:
        return False
    bias_fits = operand(node, 2) is None or code_type(source(node, 2)) == "int32"
    if not (code_type(source(node)) == "uint8" and code_type(weight) in ("int8", "uint8") and bias_fits):
        return False
    return node.op_type == "Gemm" or has_one_zero_point(weight)


def has_one_zero_point(node: ir.Node) -> bool:
    zero_point = constant(node, 2)
    return zero_point is None or len(np.unique(zero_point)) == 1


def add_constant(beside: ir.Node, name: str, array: Any) -> ir.Value:
    graph = beside.graph
    assert isinstance(graph, ir.Graph)
    name = f"{beside.name}.{name}"
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(np.shape(array)), const_value=tensor)
    graph.register_initializer(value)
    return value


def add_node(before: ir.Node, op_type: str, inputs: list[ir.Value | None], **attributes: Any) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, name=f"{before.name}.{op_type}")
    node.outputs[0].name = f"{node.name}.result"
    before.prepend(node)
    return node.outputs[0]
