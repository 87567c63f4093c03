"""QONNX files written node by node, in forms that our own exporter does not use."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes

QONNX = "qonnx.custom_op.general"
OWN = ("Quant", "IntQuant", "BipolarQuant", "Trunc", "FloatQuant", "MultiThreshold")


def sixteenths(*shape):
    """Sums of their products are exact in any order, and often ties."""
    return (torch.randn(shape) * 16).round() / 16


class Graph:
    """`graph.Relu(x)` adds a node and gives its output's name. An operand that is no name becomes an initializer."""

    def __init__(self, *shapes, opset=13, version=1):
        self.names = ["x", "y"][: len(shapes)]
        self.inputs = [helper.make_tensor_value_info(*each) for each in zip(self.names, [1, 1], shapes, strict=False)]
        self.opsets = [helper.make_opsetid("", opset), helper.make_opsetid(QONNX, version)]
        self.nodes, self.initializers = [], []

    def __getattr__(self, op):
        def add(*operands, outputs=1, domain=QONNX if op in OWN else "", **attributes):
            name = f"{op.lower()}{len(self.nodes)}"
            results = [f"{name}_{place}" for place in range(outputs)]
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def constant(self, values):
        array, name = np.asarray(values), f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name))
        return name

    def quant(self, x, scale=0.25, zero_point=0.0, bits=4.0, signed=1, narrow=0, mode="ROUND"):
        return self.Quant(x, scale, zero_point, bits, signed=signed, narrow=narrow, rounding_mode=mode)

    def weight(self, *shape, scale=0.125, **options):
        return self.quant(sixteenths(*shape) / 4, scale, **options)

    def save(self, path, *outputs):
        values = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, values, self.initializers)
        onnx.save(helper.make_model(graph, opset_imports=self.opsets, ir_version=8), path)
        return path


def executed(path, *inputs):
    """qonnx's outputs, joined over as many runs as the file's batch size asks for."""
    model = ModelWrapper(str(path)).transform(InferShapes())
    names = [value.name for value in model.graph.input if model.get_initializer(value.name) is None]
    parts = zip(*[x.split(model.get_tensor_shape(names[0])[0]) for x in inputs], strict=True)
    runs = [execute_onnx(model, {name: x.numpy() for name, x in zip(names, part, strict=True)}) for part in parts]
    return [torch.tensor(np.concatenate([run[value.name] for run in runs])) for value in model.graph.output]


def keras_cnn(path):
    """QKeras's style: channels last, a Transpose on each side of a window, and weights in Keras's order."""
    g = Graph((1, 6, 6, 2))
    first, last = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}
    kernel = g.Transpose(g.weight(3, 3, 2, 4, bits=4), perm=[3, 2, 0, 1])
    x = g.Conv(g.Transpose(g.quant("x", 0.0625, bits=8), **first), kernel, g.weight(4), kernel_shape=[3, 3])
    x = g.quant(g.Relu(g.Transpose(x, **last)), 0.125, signed=0)
    x = g.Transpose(g.MaxPool(g.Transpose(x, **first), kernel_shape=[2, 2], strides=[2, 2]), **last)
    return g.save(path, g.Add(g.MatMul(g.Reshape(x, [-1, 16]), g.weight(16, 5)), g.weight(5)))
