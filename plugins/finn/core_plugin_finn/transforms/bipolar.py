"""Gives binary activations one bit where FINN builds that right."""

import numpy as np
import onnx_ir as ir

from core_plugin_finn.datatypes import BIPOLAR, IntType
from core_plugin_finn.transforms.annotations import IS_SIGN, datatype_of, set_datatype
from core_plugin_finn.transforms.graph import constant, only_reader, set_constant


class UseBipolar(ir.passes.InPlacePass):
    """Makes a sign BIPOLAR if it flows into one dense layer with binary weights, which FINN then builds from XNORs.

    FINN recodes the sign as 0 and 1 for that layer, so no other may read it. The layer must end in thresholds: without
    them, FINN follows it with float arithmetic, on a type that is too narrow for the largest count.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in model.graph:
            layer = _dense_binary_reader(node) if node.meta.get(IS_SIGN) else None
            after = None if layer is None else only_reader(layer.outputs[0])
            is_thresholds = after is not None and after.op_type == "MultiThreshold"
            if layer is not None and after is not None and is_thresholds and _make_room(layer, after):
                _count_in_twos(layer, after)
                set_constant(node.inputs[1], constant(node.inputs[1])[:, -1:])
                node.attributes["out_dtype"] = ir.AttrString("out_dtype", BIPOLAR)
                node.attributes["out_scale"] = ir.AttrFloat32("out_scale", 2.0)
                node.attributes["out_bias"] = ir.AttrFloat32("out_bias", -1.0)
                modified = True
        return ir.passes.PassResult(model, modified)


def _dense_binary_reader(node: ir.Node) -> ir.Node | None:
    reader = only_reader(node.outputs[0])
    if reader is not None and reader.op_type in ("MaxPool", "Reshape", "Transpose"):
        return _dense_binary_reader(reader)
    if reader is None or reader.op_type not in ("MatMul", "Conv") or datatype_of(reader.inputs[1]) != BIPOLAR:
        return None
    shape = constant(reader.inputs[1]).shape
    return None if reader.op_type == "Conv" and shape[:2] == (reader.attributes["group"].as_int(), 1) else reader


def _count_in_twos(layer: ir.Node, thresholding: ir.Node) -> None:
    """Raises each threshold to the next sum that can occur, so that it stays whole as a count of equal bits."""
    weight, rows = constant(layer.inputs[1]), constant(thresholding.inputs[1])
    fan_in = len(weight) if layer.op_type == "MatMul" else weight[0].size
    rows = rows + (rows + fan_in) % 2
    set_constant(thresholding.inputs[1], rows)
    set_datatype(thresholding.inputs[1], IntType.covering(min(rows.min(), -fan_in), fan_in + 2).name)


def _make_room(layer: ir.Node, thresholding: ir.Node) -> bool:
    """Sees to it that the layer's thresholds survive as counts of equal bits, and says whether that was possible.

    FINN sizes that count by the most weights of one sign in any channel, not by their number, and clips the thresholds
    to it. A channel whose output is constant can have all its weights set to +1, which makes room for every count.
    """
    stored = constant(layer.inputs[1]).copy()
    weights = stored.T if layer.op_type == "MatMul" else stored.reshape(len(stored), -1)
    fan_in, thresholds = weights.shape[1], constant(thresholding.inputs[1])
    count = IntType.covering(-(weights < 0).sum(1).max(), (weights > 0).sum(1).max())
    if (thresholds.max() + fan_in) / 2 <= count.high + 1:
        return True
    constants = np.flatnonzero(((thresholds <= -fan_in) | (thresholds > fan_in)).all(1))
    if len(constants):
        weights[constants[0]] = 1
        set_constant(layer.inputs[1], stored)
        layer.outputs[0].name = f"{layer.name}_result"  # these are no longer the site's sums
    return len(constants) > 0
