"""Leaves the changes of shape at either end of the graph to the host, where they cost nothing."""

import math

import numpy as np
import onnx_ir as ir

from core_plugin_finn.transforms.graph import is_input, shape_of

_IN_SOFTWARE = ("Reshape", "Cast", "DequantizeLinear", "Sum", "Sigmoid", "Tanh", "Softmax", "LogSoftmax")


class ShapeOnHost(ir.passes.InPlacePass):
    """FINN builds a layer for a Reshape, but none for Flatten, Squeeze or Unsqueeze."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        reshapes = [node for node in model.graph if node.op_type == "Reshape"]
        at_ends = [node for node in reshapes if is_input(node.inputs[0]) or _is_last(node)]
        for node in at_ends:
            before, after = shape_of(node.inputs[0]), shape_of(node.outputs[0])
            shorter, longer = sorted([before, after], key=len)
            units = [dim for dim in range(len(longer)) if (*shorter[:dim], 1, *shorter[dim:]) == longer]
            if after == (1, math.prod(before)) and before[0] == 1:
                node.op_type = "Flatten"
                node.resize_inputs(1)
                node.attributes.clear()
                node.attributes["axis"] = ir.AttrInt64("axis", 1)
            elif units:
                axes = ir.val(f"{node.name}_axes", const_value=ir.tensor(np.array(units[-1:], dtype=np.int64)))
                model.graph.register_initializer(axes)
                node.op_type = "Squeeze" if before == longer else "Unsqueeze"
                node.replace_input_with(1, axes)
                node.attributes.clear()
        return ir.passes.PassResult(model, modified=bool(at_ends))


def _is_last(node: ir.Node) -> bool:
    return all(reader.op_type in _IN_SOFTWARE and _is_last(reader) for reader in node.outputs[0].consumers())
