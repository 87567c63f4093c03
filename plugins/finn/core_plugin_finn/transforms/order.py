"""Moves thresholds to where FINN builds them best. Neither pass changes a result."""

import math

import numpy as np
import onnx_ir as ir

from core_plugin_finn.thresholds import LAYOUTS, MANY_THRESHOLDS
from core_plugin_finn.transforms.annotations import datatype_of
from core_plugin_finn.transforms.graph import constant, is_forked, is_input, only_reader, origin, set_constant, shape_of


class ThresholdFirst(ir.passes.InPlacePass):
    """Puts thresholds ahead of a max pool or a flatten, so that they join their matrix layer and fewer bits flow on."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in [node for node in model.graph if node.op_type == "MultiThreshold"]:
            while (before := _sole_feeder(node)) is not None and _can_pass(node, before):
                _swap(before, node)
                modified = True
        return ir.passes.PassResult(model, modified)


class ShapeInputFirst(ir.passes.InPlacePass):
    """Puts an input's thresholds behind the changes of shape that follow, which FINN takes only at the very start.

    Those on floats stay ahead of a flatten, behind which FINN would store a copy of them for every feature.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in [node for node in model.graph if node.op_type == "MultiThreshold"]:
            if len(constant(node.inputs[1])) > 1 or not is_input(node.inputs[0]) or is_forked(origin(node.inputs[0])):
                continue
            while (after := only_reader(node.outputs[0])) is not None and after.op_type in ("Reshape", "Transpose"):
                to_channels_last = tuple(after.attributes.get_ints("perm", ())) == (0, 2, 3, 1)
                rank = len(shape_of(after.outputs[0]))
                if to_channels_last or rank not in LAYOUTS or (rank == 2 and _reads_floats(node)):
                    break
                _swap(node, after)
                modified = True
        return ir.passes.PassResult(model, modified)


def _reads_floats(thresholding: ir.Node) -> bool:
    return datatype_of(thresholding.inputs[1]) is None


def _sole_feeder(node: ir.Node) -> ir.Node | None:
    source = node.inputs[0]
    return source.producer() if source is not None and only_reader(source) is node else None


def _can_pass(node: ir.Node, before: ir.Node) -> bool:
    """Before a flatten, the thresholds are cut down to one row for each channel."""
    if before.op_type == "MaxPool":
        return not any(before.attributes["pads"].as_ints())  # FINN pads only unsigned integers
    if before.op_type != "Reshape" or len(shape_of(before.outputs[0])) != 2:
        return False
    shape, thresholds = shape_of(before.inputs[0]), constant(node.inputs[1])
    if is_input(before.inputs[0]):
        is_large = math.prod(shape) * thresholds.size > MANY_THRESHOLDS
        return is_large and len(thresholds) == 1 and len(shape) in (3, 4) and _reads_floats(node)
    if len(shape) != 4:
        return False
    if len(thresholds) > 1:
        by_channel = thresholds.reshape(shape[1], -1, thresholds.shape[1])
        if np.any(by_channel != by_channel[:, :1]):
            return False
        set_constant(node.inputs[1], by_channel[:, 0])
    return True


def _swap(first: ir.Node, second: ir.Node) -> None:
    """The last result keeps its name. The one between the two is no site's value any more, and loses its own."""
    source, middle, result = first.inputs[0], first.outputs[0], second.outputs[0]
    graph, name = first.graph, result.name
    assert graph is not None
    shapes = shape_of(source), shape_of(result)
    result.replace_all_uses_with(middle, replace_graph_outputs=True)
    second.replace_input_with(0, source)
    first.replace_input_with(0, result)
    graph.remove(first)
    graph.insert_after(second, first)
    result.name, middle.name = f"{second.name}_result", name
    thresholds = first if first.op_type == "MultiThreshold" else second
    result.shape, middle.shape = ir.Shape(shapes[thresholds is first]), ir.Shape(shapes[1])
    thresholds.attributes.pop("data_layout", None)
    if layout := LAYOUTS[len(shapes[thresholds is first])]:
        thresholds.attributes["data_layout"] = ir.AttrString("data_layout", layout)
