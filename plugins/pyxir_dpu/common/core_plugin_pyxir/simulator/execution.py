"""Loads a file, checks its inputs, and runs it sample by sample in the form that it has."""

import os
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from core import ConfigError
from core_plugin_pyxir.simulator import pyxir, qdq


def simulate(file: onnx.ModelProto | str | os.PathLike[str], *inputs: Any) -> dict[str, np.ndarray]:
    """Runs an exported file on arrays or tensors, and returns the real values of all its tensors by name.

    The DPU's nodes work on integers alone. The others are the CPU's, and run in onnx's reference implementation. A file
    for one sample is run once for each. In a Q/DQ file, QuantizeLinear rounds half up as the DPU does, and the
    unrounded tensors inside a layer of the DPU are not returned.
    """
    model = file if isinstance(file, onnx.ModelProto) else _loaded(file)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    declared = [value for value in graph.input if value.name not in constants]
    feeds = _feeds(declared, inputs)
    if any(value.type.tensor_type.shape.dim[0].dim_value != 1 for value in declared):
        return _run(model, constants, feeds)
    if len(counts := {len(x) for x in feeds.values()}) > 1:
        raise ConfigError("the inputs hold different numbers of samples.", "Give each the same batch size.", "simulate")
    if counts == {0}:
        found = _run(model, constants, {name: np.zeros((1, *x.shape[1:]), x.dtype) for name, x in feeds.items()})
        return {name: np.atleast_1d(x)[:0] for name, x in found.items()}
    runs = [_run(model, constants, {name: x[i : i + 1] for name, x in feeds.items()}) for i in range(*counts)]
    if len(runs) == 1:
        return runs[0]
    return {name: np.concatenate([np.atleast_1d(run[name]) for run in runs]) for name in runs[0]}


def _run(model: onnx.ModelProto, constants: dict[str, np.ndarray], feeds: dict[str, Any]) -> dict[str, np.ndarray]:
    nodes = model.graph.node
    is_qdq = any(node.op_type == "QuantizeLinear" for node in nodes) and all(node.domain != "pyxir" for node in nodes)
    return (qdq.run if is_qdq else pyxir.run)(model, constants, feeds)


def _feeds(declared: list[onnx.ValueInfoProto], inputs: tuple[Any, ...]) -> dict[str, np.ndarray]:
    if len(inputs) != len(declared):
        names = ", ".join(value.name for value in declared)
        raise ConfigError(f"the file has {len(declared)} inputs, but got {len(inputs)}.", f"Pass {names}, in order.")
    feeds = {}
    for value, x in zip(declared, inputs, strict=True):
        array = x.numpy(force=True) if hasattr(x, "numpy") else np.asarray(x)
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if array.dtype != "float32" or array.ndim != len(shape) or list(array.shape[1:]) != shape[1:]:
            cause = f"the file takes a batch of {tuple(shape[1:])} in float32, but got {array.shape} of {array.dtype}."
            raise ConfigError(cause, "Convert the input.", value.name)
        feeds[value.name] = array
    return feeds


def _loaded(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except (OSError, TypeError, DecodeError, onnx.checker.ValidationError) as error:
        cause = f"the file cannot be read: {error}"
        raise ConfigError(cause, "Pass the path of an exported file.", "simulate") from error
    return model
