"""Runs a Q/DQ file in ONNX Runtime, with ONNX's rounding or the DPU's. It shares nothing with the plugin."""

import copy

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper


def rounding_half_up(file):
    """The file with each QuantizeLinear's input rounded half up already. A pool's float noise gets a nudge."""
    file, nodes = copy.deepcopy(file), []
    pooled = {node.output[0] for node in file.graph.node if node.op_type == "Mul"}
    pooled |= {node.output[0] for node in file.graph.node if node.op_type == "Relu" and node.input[0] in pooled}
    for node in file.graph.node:
        if node.op_type == "QuantizeLinear":
            (x, scale, _), name = node.input, node.output[0]
            half = 0.5 + 2.0**-14 if x in pooled else 0.5
            nodes += [
                helper.make_node("Div", [x, scale], [f"{name}.steps"]),
                helper.make_node("Cast", [f"{name}.steps"], [f"{name}.wide"], to=onnx.TensorProto.DOUBLE),
                helper.make_node("Constant", [], [f"{name}.half"], value=numpy_helper.from_array(np.array(half))),
                helper.make_node("Add", [f"{name}.wide", f"{name}.half"], [f"{name}.raised"]),
                helper.make_node("Floor", [f"{name}.raised"], [f"{name}.floor"]),
                helper.make_node("Cast", [f"{name}.floor"], [f"{name}.whole"], to=onnx.TensorProto.FLOAT),
                helper.make_node("Mul", [f"{name}.whole", scale], [f"{name}.real"]),
            ]
            node.input[0] = f"{name}.real"
        nodes.append(copy.deepcopy(node))
    del file.graph.node[:]
    file.graph.node.extend(nodes)
    return file


def run_as_written(file, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file.SerializeToString(), options)
    runs = [session.run(None, {file.graph.input[0].name: each[None].numpy()}) for each in x]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*runs, strict=True)]
