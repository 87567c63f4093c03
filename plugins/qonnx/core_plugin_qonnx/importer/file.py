"""Opens a file, and makes sure that its graph is whole."""

import graphlib
import math
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
import onnx.inliner

from core import ConfigError, UnsupportedError

STANDARD, QONNX, CHANNELS_LAST = "", "qonnx.custom_op.general", "qonnx.custom_op.channels_last"
_ALIASES = {"ai.onnx": STANDARD} | dict.fromkeys(("onnx.brevitas", "finn.custom_op.general", "finn", "qonnx"), QONNX)
_OLDEST_OPSET = 7
# These stand in for sizes that the file leaves open. A batch of one would hide an operator that works across samples.
_OPEN_BATCH, _OPEN_SIZE = 3, 32
_MAX_ELEMENTS = 2**28
_CHECKPOINTS = (b"PK\x03\x04", b"\x89HDF")  # how zip and HDF5 files start


@attrs.frozen(eq=False)
class Node:
    """`label` names it in errors."""

    label: str
    domain: str
    op: str
    opset: int
    attributes: dict[str, Any]
    proto: onnx.NodeProto


@attrs.frozen
class Input:
    """`open_axes` have a symbolic size in the file, and a made-up one in `shape`."""

    name: str
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]


@attrs.frozen
class File:
    """`nodes` are those that the outputs need, in an order in which they can run."""

    name: str
    inputs: list[Input]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    nodes: list[Node]


def damaged(cause: str, where: str) -> ConfigError:
    return ConfigError(f"the file is damaged: {cause}", "Export or copy it again.", where)


def read(path: str | os.PathLike[str]) -> File:
    if not isinstance(path, str | os.PathLike):
        cause = f"`path` cannot be a {type(path).__name__}."
        raise ConfigError(cause, "Pass the path of a file, such as `onnx.save` writes.", "import_model")
    name = os.fspath(path)
    model = _load(name)
    graph, opset = model.graph, _opset(model, name)
    constants = {tensor.name: _array(tensor, name) for tensor in graph.initializer}
    inputs = [_input(value, name) for value in graph.input if value.name not in constants]
    outputs = [value.name for value in graph.output]
    if not inputs or not outputs:
        raise damaged(f"its graph has no {'output' if inputs else 'input'}.", name)
    nodes = [_node(proto, opset) for proto in graph.node]
    given = {*constants, *[each.name for each in inputs]}
    return File(name, inputs, outputs, constants, _needed(nodes, given, outputs, name))


def _load(name: str) -> onnx.ModelProto:
    try:
        content = Path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"it cannot be opened: {error.strerror}.", "Pass the path of a QONNX file.", name) from error
    if content.startswith(_CHECKPOINTS):
        remedy = "Load it in the library that wrote it, and export it as QONNX, as Brevitas's `export_qonnx` does."
        raise ConfigError("it is an archive or a checkpoint of PyTorch or Keras, and no ONNX file.", remedy, name)
    try:
        model = onnx.load_model_from_string(content)
    except Exception as error:
        raise damaged("it is cut short, or is no ONNX file.", name) from error
    if not model.HasField("graph"):
        raise damaged("it is empty, cut short, or is no ONNX file.", name)
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(name)))
    except Exception as error:
        remedy = "Put the whole data file beside it, under the name that it was written with."
        raise ConfigError(f"its external data cannot be read: {error}", remedy, name) from error
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise damaged(f"its functions cannot be inlined: {error}", name) from error


def _opset(model: onnx.ModelProto, name: str) -> int:
    versions = [int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not versions and any(node.domain in ("", "ai.onnx") for node in model.graph.node):
        raise damaged("it names no opset, as happens if its end is cut off.", name)
    if versions and versions[0] < _OLDEST_OPSET:
        cause = f"it has opset {versions[0]}, and the oldest that can be imported is {_OLDEST_OPSET}."
        raise UnsupportedError(cause, "Export it again with a newer opset.", name)
    return versions[0] if versions else _OLDEST_OPSET


def _array(tensor: onnx.TensorProto, name: str) -> np.ndarray:
    """Doubles become float32, as they do when qonnx opens the file."""
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except Exception as error:
        raise damaged(f"the data of {tensor.name!r} does not fit its type and shape.", name) from error
    if array.dtype.kind == "f" and np.isnan(array).any():
        cause = f"the tensor {tensor.name!r} holds NaN."
        raise ConfigError(cause, "The file is damaged, or training had diverged. Export a sound checkpoint.", name)
    return single_precision(array)


def single_precision(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype == np.float64 else array


def _input(value: onnx.ValueInfoProto, name: str) -> Input:
    tensor = value.type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        types = {number: text for text, number in onnx.TensorProto.DataType.items()}
        cause = f"the input {value.name!r} has the type {types.get(tensor.elem_type, 'UNDEFINED')}."
        raise UnsupportedError(cause, "Export the model with float32 inputs.", name)
    if not tensor.HasField("shape"):
        raise UnsupportedError(f"the input {value.name!r} has no shape.", "Export it with a fixed input shape.", name)
    sizes = [dim.dim_value for dim in tensor.shape.dim]
    shape = tuple(size if size > 0 else _OPEN_SIZE if axis else _OPEN_BATCH for axis, size in enumerate(sizes))
    if math.prod(shape) > _MAX_ELEMENTS:
        cause = f"the input {value.name!r} has the shape {shape}, which is too large to verify."
        raise UnsupportedError(cause, "Export it with a smaller input, such as a batch of one.", name)
    return Input(value.name, shape, tuple(axis for axis, size in enumerate(sizes) if size <= 0))


def _node(proto: onnx.NodeProto, opset: int) -> Node:
    label = f"{proto.op_type} node {proto.name or next(iter(proto.output), '')!r}"
    if not isinstance(proto.op_type, str) or not isinstance(proto.domain, str):
        raise damaged("its operator's name is no text.", label)
    try:
        values = {item.name: onnx.helper.get_attribute_value(item) for item in proto.attribute}
        attributes = {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}
    except ValueError as error:
        raise damaged("an attribute cannot be read.", label) from error
    return Node(label, _ALIASES.get(proto.domain, proto.domain), proto.op_type, opset, attributes, proto)


def _needed(nodes: list[Node], given: set[str], outputs: list[str], name: str) -> list[Node]:
    producers: dict[str, Node] = {}
    for node in nodes:
        for output in filter(None, node.proto.output):
            if output in given or producers.setdefault(output, node) is not node:
                raise damaged(f"the tensor {output!r} has two sources.", node.label)

    def sources(names: Any, reader: str) -> list[Node]:
        if missing := [each for each in names if each not in given and each not in producers]:
            raise damaged(f"nothing gives the tensor {missing[0]!r}.", reader)
        return [producers[each] for each in names if each in producers]

    needs: dict[Node, list[Node]] = {}
    waiting = sources(outputs, name)
    while waiting:
        if (node := waiting.pop()) not in needs:
            needs[node] = sources([*filter(None, node.proto.input)], node.label)
            waiting += needs[node]
    places = {node: place for place, node in enumerate(nodes)}
    if all(places[source] < places[node] for node in needs for source in needs[node]):
        return [node for node in nodes if node in needs]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise damaged("it depends on its own result.", error.args[1][0].label) from None
