"""Hashes of what an ONNX file computes."""

import hashlib

import onnx


def anonymous(model):
    """A copy without the names that an exporter makes up. Inputs, outputs and the results of layers keep theirs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = 10  # which the stored hashes have. It says nothing about what the file computes
    graph = copy.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}

    def renamed(name):
        return names.setdefault(name, name if name.endswith("/output") else f"{len(names):06}")

    for node in graph.node:
        node.name = ""
        for side in (node.input, node.output):
            side[:] = map(renamed, list(side))
    for values, key in (
        (graph.initializer, "name"),
        (graph.value_info, "name"),
        (graph.quantization_annotation, "tensor_name"),
    ):
        for value in values:
            setattr(value, key, renamed(getattr(value, key)))
        values.sort(key=lambda value, key=key: getattr(value, key))
    return copy


def fingerprint(model):
    """It covers the nodes with their order, attributes and wiring, and all constants, shapes and annotations."""
    return hashlib.sha256(anonymous(model).SerializeToString(deterministic=True)).hexdigest()
