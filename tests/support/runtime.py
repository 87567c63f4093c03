"""ONNX Runtime as a user would call it, sharing no code with the product."""

import collections
import tempfile
from pathlib import Path

import onnx
import onnxruntime
import torch

INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat"}


def run_file(model, *inputs):
    """All outputs of a ModelProto or a path, from a session with no options."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source)
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feeds)]


def operators(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def optimized_operators(model):
    """The operators that a default session really runs."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
        options.log_severity_level = 3
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return operators(onnx.load(options.optimized_model_filepath))


def integer_kernels(model):
    return sum(count for name, count in optimized_operators(model).items() if name in INTEGER_KERNELS)


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
