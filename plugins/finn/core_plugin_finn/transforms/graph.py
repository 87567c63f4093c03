"""Small questions and edits that the passes share."""

import numpy as np
import onnx_ir as ir

_SHAPING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that alone reads `value`, as its first input."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and uses[0].idx == 0 and not value.is_graph_output() else None


def is_input(value: ir.Value | None) -> bool:
    """Whether `value` is an input of the graph, in whatever shape."""
    producer = None if value is None else value.producer()
    return producer is None or (producer.op_type in _SHAPING and is_input(producer.inputs[0]))


def shape_of(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    assert value.shape is not None
    return value.shape.numpy()


def constant(value: ir.Value | None) -> np.ndarray:
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy()


def set_constant(value: ir.Value | None, array: np.ndarray) -> None:
    assert value is not None
    value.const_value = ir.tensor(np.ascontiguousarray(array), name=value.name)
    value.shape = ir.Shape(array.shape)
