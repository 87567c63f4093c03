"""Moves the weights of a model past protobuf's 2 GB into a file of their own: ONNX's external data."""

import math
from collections.abc import Iterator
from typing import Any

import onnx

LIMIT = 2**31 - 2**25  # bytes of weights. The rest is left for the graph
_SMALL = 1024  # a tensor below this stays in the graph, where shape inference can read it
_ALIGNMENT = 1 << 16  # so that a runtime can map a large tensor into memory


def _size(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(_size, model.graph.initializer)) > LIMIT


def split(model: onnx.ModelProto, location: str) -> tuple[bytes, Iterator[bytes]]:
    """The graph's file, and the pieces of the file named `location` beside it. `model` is left as it is."""
    light, moved, offset = onnx.ModelProto(**_fields(model, "graph")), [], 0
    light.graph.CopyFrom(onnx.GraphProto(**_fields(model.graph, "initializer")))
    for tensor in model.graph.initializer:
        if _size(tensor) < _SMALL or not tensor.HasField("raw_data"):
            light.graph.initializer.append(tensor)
            continue
        length = len(tensor.raw_data)
        gap = -offset % _ALIGNMENT if length >= 16 * _ALIGNMENT else 0
        stub = light.graph.initializer.add(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        stub.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset + gap), ("length", length)):
            stub.external_data.add(key=key, value=str(value))
        moved.append((gap, tensor))
        offset += gap + length
    pieces = (piece for gap, tensor in moved for piece in (bytes(gap), tensor.raw_data))
    return light.SerializeToString(deterministic=True), pieces


def _fields(message: Any, without: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != without}
