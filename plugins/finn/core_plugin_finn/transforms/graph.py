"""Small questions and edits that the passes share."""

import numpy as np
import onnx_ir as ir

_SHAPING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that alone reads `value`, as its first input."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and uses[0].idx == 0 and not value.is_graph_output() else None


def is_forked(value: ir.Value) -> bool:
    return len(value.uses()) + value.is_graph_output() > 1


def origin(value: ir.Value | None) -> ir.Value:
    """The same elements, before any changes of shape."""
    assert value is not None
    producer = value.producer()
    return origin(producer.inputs[0]) if producer is not None and producer.op_type in _SHAPING else value


def is_input(value: ir.Value | None) -> bool:
    """Whether `value` is an input of the graph, in whatever shape."""
    return origin(value).producer() is None


def site_after(node: ir.Node) -> str:
    """The key of the first site whose result follows from `node`. At the very end, the output's name."""
    result = node.outputs[0]
    if (result.name or "").endswith("/output") or not result.uses():
        return (result.name or "").removesuffix("/output")
    return site_after(result.consumers()[0])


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
