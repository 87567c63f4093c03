"""Tensors with several readers, on which FINN's passes rewire the first reader alone."""

import onnx_ir as ir

from core import UnsupportedError
from core_plugin_finn.transforms.graph import constant, is_forked, is_input, origin, set_constant, shape_of, site_after


class FlattenForEachLayer(ir.passes.InPlacePass):
    """Lets a linear layer flatten a shared image by itself, channels last, with its weights in that order.

    FINN does that rewrite too, but removes the nodes that the other readers need, and computes on with no error.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, count = model.graph, len(model.graph)
        if any(node.op_type == "DebugMarker" for node in graph):  # they fork every tensor, in a file that is not built
            return ir.passes.PassResult(model, modified=False)
        for node in [node for node in graph if node.op_type == "Reshape" and len(shape_of(node.outputs[0])) == 2]:
            image, flat = node.inputs[0], node.outputs[0]
            assert image is not None
            if is_input(image) and is_forked(origin(image)):
                cause = "it flattens an input that other layers read too, which FINN cannot stream."
                remedy = "Quantize the input once, and hand that to all of them."
                raise UnsupportedError(cause, remedy, site_after(node))
            if len(shape_of(image)) == 4 and not is_input(image) and (is_forked(image) or is_forked(flat)):
                for layer in [reader for reader in flat.consumers() if reader.op_type == "MatMul"]:
                    _flatten_for(layer, node, image)
                if flat.uses() or flat.is_graph_output():
                    _turn_and_back(node, image)
        return ir.passes.PassResult(model, modified=len(graph) > count)


def _channels_last(image: ir.Value) -> ir.Node:
    batch, channels, *size = shape_of(image)
    turn = ir.node("Transpose", [image], {"perm": [0, 2, 3, 1]})
    turn.outputs[0].shape, turn.outputs[0].type = ir.Shape([batch, *size, channels]), image.type
    return turn


def _turn_and_back(flatten: ir.Node, image: ir.Value) -> None:
    """Has the stream fork while it is channels last. FINN drops a flatten that directly follows the fork."""
    turn = _channels_last(image)
    back = ir.node("Transpose", turn.outputs, {"perm": [0, 3, 1, 2]})
    back.outputs[0].shape, back.outputs[0].type = image.shape, image.type
    flatten.prepend([turn, back])
    flatten.replace_input_with(0, back.outputs[0])


def _flatten_for(layer: ir.Node, flatten: ir.Node, image: ir.Value) -> None:
    turn, channels = _channels_last(image), shape_of(image)[1]
    own = ir.node("Reshape", [*turn.outputs, flatten.inputs[1]])
    own.outputs[0].shape, own.outputs[0].type = flatten.outputs[0].shape, image.type
    layer.prepend([turn, own])
    layer.replace_input_with(0, own.outputs[0])
    weight = constant(layer.inputs[1])
    set_constant(layer.inputs[1], weight.reshape(channels, -1, weight.shape[1]).swapaxes(0, 1).reshape(weight.shape))


class RefuseTwins(ir.passes.InPlacePass):
    """FINN cannot duplicate a stream for two inputs of one node."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in model.graph:
            if node.op_type in ("Add", "Concat") and len(set(map(origin, node.inputs))) < len(node.inputs):
                remedy = "Multiply by 2, or use QuantEltwiseAdd or QuantCat with an `input_quant` of fewer bits."
                raise UnsupportedError("it reads one tensor twice, which FINN cannot wire.", remedy, site_after(node))
        return ir.passes.PassResult(model, modified=False)
