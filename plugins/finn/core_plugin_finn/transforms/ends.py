"""Leaves the changes of shape at either end of the graph to the host, where they cost nothing."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from core_plugin_finn.transforms.graph import is_forked, origin, shape_of

_IN_SOFTWARE = ("Reshape", "Sum", "Exp", "LogSoftmax", "DepthToSpace")


class ShapeOnHost(ir.passes.InPlacePass):
    """FINN builds a layer for a Reshape, but none for Flatten, Squeeze or Unsqueeze."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        reshapes = [node for node in model.graph if node.op_type == "Reshape"]
        for node in reshapes:
            if not (_is_first(node) or _is_last(node)):
                continue
            before, after = shape_of(node.inputs[0]), shape_of(node.outputs[0])
            shorter, longer = sorted([before, after], key=len)
            added = itertools.combinations(range(len(longer)), len(longer) - len(shorter))
            units = [dims for dims in added if tuple(np.delete(longer, dims)) == shorter]
            if after == (1, math.prod(before)) and before[0] == 1:
                node.op_type = "Flatten"
                node.resize_inputs(1)
                node.attributes.clear()
                node.attributes["axis"] = ir.AttrInt64("axis", 1)
            elif units:
                axes = ir.val(f"{node.name}_axes", const_value=ir.tensor(np.array(units[-1], dtype=np.int64)))
                model.graph.register_initializer(axes)
                node.op_type = "Squeeze" if before == longer else "Unsqueeze"
                node.replace_input_with(1, axes)
                node.attributes.clear()
        return ir.passes.PassResult(model, modified=any(node.op_type != "Reshape" for node in reshapes))


def _is_first(node: ir.Node) -> bool:
    """Whether only software comes before it. FINN builds every Transpose but the graph's first node."""
    if is_forked(origin(node.inputs[0])):  # a layer that duplicates the stream comes first
        return False
    before = None if node.inputs[0] is None else node.inputs[0].producer()
    if before is not None and before.op_type == "Transpose":
        return before.graph is not None and before.graph[0] is before
    return before is None or (before.op_type in ("Flatten", "Squeeze", "Unsqueeze") and _is_first(before))


def _is_last(node: ir.Node) -> bool:
    """Whether only software comes after it. All from a Cast on is the host's."""
    readers = [reader for reader in node.outputs[0].consumers() if reader.op_type != "Cast"]
    return all(reader.op_type in _IN_SOFTWARE and _is_last(reader) for reader in readers)
