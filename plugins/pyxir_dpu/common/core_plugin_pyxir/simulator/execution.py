"""Takes a file's tensors from node to node, and between the CPU's floats and the DPU's codes."""

import os
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from core import ConfigError, UnsupportedError
from core_plugin_pyxir.simulator.operators import OPERATORS, Fixed, Illegal, leaky, to_position

_REMEDY = "Export the model again. The simulator runs only what the DPU can."


def simulate(file: onnx.ModelProto | str | os.PathLike[str], *inputs: Any) -> dict[str, np.ndarray]:
    """Runs an exported file on arrays or tensors, and returns the real values of all its tensors by name.

    The nodes of domain `pyxir` work on integers alone. The others are the CPU's, and run in onnx's reference
    implementation. A file for one sample is run once for each.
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


def _run(model: onnx.ModelProto, constants: dict[str, np.ndarray], values: dict[str, Any]) -> dict[str, np.ndarray]:
    graph = model.graph
    as_codes = any((entry.key, entry.value) == ("weights", "codes") for entry in model.metadata_props)
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    for node in graph.node:
        given = [constants[name] if name in constants else values[name] for name in node.input]
        if node.domain != "pyxir":
            values.update(zip(node.output, _on_the_cpu(model, node, given), strict=True))
            continue
        is_unrounded = [(each.domain, each.op_type) for each in readers[node.output[0]]] == [("pyxir", "LeakyRelu")]
        try:
            values[node.output[0]] = _on_the_dpu(node, given, as_codes, is_unrounded)
        except Illegal as error:
            raise UnsupportedError(f"its {node.op_type} {error}.", _REMEDY, node.output[0]) from None
    return {name: _real(value) for name, value in values.items()}


def _on_the_dpu(node: onnx.NodeProto, given: list[Any], as_codes: bool, is_unrounded: bool) -> Fixed:
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    names = [name.decode() for name in attributes.pop("vai_quant", [])]
    pairs = {name.removeprefix("vai_quant_"): attributes.pop(name) for name in names}
    if "in" not in pairs or any(bits != 8 for numbers in pairs.values() for bits in numbers[::2]):
        raise Illegal("lacks 8-bit positions")
    positions = {kind: numbers[1::2] for kind, numbers in pairs.items()}
    output = positions.get("out", [None])[0]
    if node.op_type == "LeakyRelu":
        if not isinstance(given[0], Fixed) or not given[0].is_sum or abs(attributes["alpha"] - 0.1) > 1e-6:
            raise Illegal("is not one of slope 0.1 that alone reads a convolution")
        return to_position(leaky(given[0]), output)
    if node.op_type not in OPERATORS:
        raise Illegal("is no operator of the DPU")
    operands = [_entered(x, position) for x, position in zip(given, positions["in"], strict=False)]
    for x, kind in zip(given[len(operands) :], ("weights", "biases"), strict=False):
        operands.append(_stored(x, positions[kind][0], as_codes or x.dtype.kind == "i"))
    result = OPERATORS[node.op_type](*operands, output=output, **attributes)
    return result if output is None or (is_unrounded and result.is_sum) else to_position(result, output)


def _entered(x: Any, position: int) -> Fixed:
    """The runtime converts what comes from the CPU. Between two DPU nodes nothing does."""
    if not isinstance(x, Fixed) or x.is_sum:
        if np.isnan(_real(x)).any():
            raise ConfigError("NaN reaches the DPU, which has no code for it.", "Remove it from the input.")
        codes = np.floor(np.ldexp(_real(x), position, dtype="float64") + 0.5)
        return Fixed(codes.clip(-128, 127).astype("int64"), position)
    if x.position != position:
        raise Illegal(f"reads position {position} from a tensor at {x.position}")
    return x


def _stored(x: np.ndarray, position: int, as_codes: bool) -> Fixed:
    steps = x if as_codes else np.ldexp(x, position)
    codes = steps.clip(-128, 127).astype("int64")
    if (codes != steps).any():
        raise Illegal(f"has a constant that is no 8-bit code at position {position}")
    return Fixed(codes, position)


def _real(x: Any) -> np.ndarray:
    real: np.ndarray = np.ldexp(x.codes.astype("float64"), -x.position).astype("float32") if isinstance(x, Fixed) else x
    return real


def _on_the_cpu(model: onnx.ModelProto, node: onnx.NodeProto, given: list[Any]) -> list[Any]:
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in dict.fromkeys(x)] for x in (node.input, node.output))
    graph = onnx.helper.make_graph([node], "cpu", inputs, outputs)
    evaluator = ReferenceEvaluator(graph, opsets={each.domain: each.version for each in model.opset_import})
    with np.errstate(all="ignore"):
        return list(evaluator.run(None, dict(zip(node.input, map(_real, given), strict=True))))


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
