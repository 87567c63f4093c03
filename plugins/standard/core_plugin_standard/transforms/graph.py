"""Walks a graph, and adds to it."""

from typing import Any

import numpy as np
import onnx_ir as ir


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


def add_constant(beside: ir.Node, name: str, array: Any, stem: str | None = None) -> ir.Value:
    graph = beside.graph
    assert isinstance(graph, ir.Graph)
    name = f"{stem or beside.name}.{name}"
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(np.shape(array)), const_value=tensor)
    graph.register_initializer(value)
    return value


def add_node(
    before: ir.Node, op_type: str, inputs: list[ir.Value | None], stem: str | None = None, /, **attributes: Any
) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, name=f"{stem or before.name}.{op_type}")
    node.outputs[0].name = f"{node.name}.result"
    before.prepend(node)
    return node.outputs[0]
