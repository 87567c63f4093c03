"""Transforms of the finished file."""

import copy
from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from core_plugin_pyxir.placeholders import DOMAIN, UNROUNDED


def drop_private_attributes(model: onnx.ModelProto) -> None:
    for node in model.graph.node:
        for attribute in [each for each in node.attribute if each.name == UNROUNDED and node.domain == DOMAIN]:
            node.attribute.remove(attribute)


def read_first_without_positions(model: onnx.ModelProto) -> None:
    """Moves each Relu and CPU node up to its producer. PyXIR finds such a reader's position only if it is first."""
    nodes = [copy.deepcopy(node) for node in model.graph.node]
    made = {name for node in nodes for name in node.output}
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    waiting: list[onnx.NodeProto] = []
    for node in reversed(nodes):
        moves = (node.op_type == "Relu" or node.domain != DOMAIN) and made.intersection(node.input) == {*node.input[:1]}
        (readers[node.input[0]] if moves and node.input else waiting).append(node)
    ordered = []
    while waiting:
        ordered.append(waiting.pop())
        waiting += [reader for name in ordered[-1].output for reader in readers[name]]
    del model.graph.node[:]
    model.graph.node.extend(ordered)


def store_codes(model: onnx.ModelProto) -> None:
    """Weights and biases as their codes: int32 for a Conv, and float32 for a Gemm."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    declared = {value.name: value for value in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.domain != DOMAIN or node.op_type not in ("Conv", "Gemm"):
            continue
        positions = {attribute.name: attribute.ints for attribute in node.attribute}
        for name, kind in zip(node.input[1:], ("weights", "biases"), strict=False):
            tensor = constants.pop(name)
            codes = np.ldexp(numpy_helper.to_array(tensor), positions[f"vai_quant_{kind}"][1])
            dtype = "int32" if node.op_type == "Conv" else "float32"
            tensor.CopyFrom(numpy_helper.from_array(codes.astype(dtype), name))
            if name in declared:
                declared[name].type.tensor_type.elem_type = tensor.data_type
    model.metadata_props.add(key="weights", value="codes")
