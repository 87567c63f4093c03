"""qonnx as a user would call it, sharing no code with the product."""

import numpy as np
import onnx
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx


def context(proto, *sample):
    """Every tensor of the file, for one sample."""
    feeds = {value.name: x.numpy() for value, x in zip(proto.graph.input, sample, strict=True)}
    return execute_onnx(ModelWrapper(proto, make_deepcopy=True), feeds, return_full_exec_context=True)


def run_qonnx(proto, *inputs):
    """All outputs, for a batch."""
    runs = [context(proto, *sample) for sample in zip(*[x.split(1) for x in inputs], strict=True)]
    return [torch.tensor(np.concatenate([run[value.name] for run in runs])) for value in proto.graph.output]


def assert_computes(proto, model, x, tolerance=0.0):
    with torch.no_grad():
        expected = model(x)
    expected = expected if isinstance(expected, list) else [expected]
    torch.testing.assert_close(run_qonnx(proto, x), expected, rtol=0, atol=tolerance)


def nodes(proto, op_type):
    return [node for node in proto.graph.node if node.op_type == op_type]


def attributes(node):
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def datatype(proto, name):
    return ModelWrapper(proto, make_deepcopy=True).get_tensor_datatype(name).name
