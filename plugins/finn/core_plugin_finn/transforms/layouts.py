"""Turns those nodes channels-last that FINN would rearrange wrongly."""

import onnx_ir as ir

from core_plugin_finn.placeholders import DOMAIN
from core_plugin_finn.transforms.graph import is_forked, shape_of


class ChannelsLast(ir.passes.InPlacePass):
    """FINN rearranges a max pool for its first reader alone, and breaks the others.

    It also tells an image's layout from that of the graph's input. Where that is no image, it takes the last dimension
    for the channels of any thresholds that follow no convolution. And thresholds beside a fork would have the
    whole fork turned channels-first and back, in layers that each hold a frame.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        from_images = all(len(shape_of(value)) == 4 for value in model.graph.inputs)
        count = len(model.graph)
        for node in list(model.graph):
            source, result = node.inputs[0], node.outputs[0]
            if node.op_type == "MaxPool" and is_forked(result):
                _wrap(node, "MaxPoolNHWC", {})
            elif node.op_type == "MultiThreshold" and len(shape_of(result)) == 4:
                assert source is not None
                producer = source.producer()
                is_branch = producer is not None and is_forked(source)
                follows_layer = producer is not None and producer.op_type in ("Conv", "ConvTranspose")
                if is_branch or (not follows_layer and (is_forked(result) or not from_images)):
                    _wrap(node, node.op_type, {"data_layout": "NHWC"})
        if len(model.graph) > count:
            model.opset_imports.setdefault(DOMAIN, 1)
        return ir.passes.PassResult(model, modified=len(model.graph) > count)


def _wrap(node: ir.Node, op_type: str, attributes: dict[str, str]) -> None:
    source, result = node.inputs[0], node.outputs[0]
    before = ir.node("Transpose", [source], {"perm": [0, 2, 3, 1]})
    inner = ir.node(op_type, [*before.outputs, *node.inputs[1:]], {**node.attributes, **attributes}, domain=DOMAIN)
    after = ir.node("Transpose", inner.outputs, {"perm": [0, 3, 1, 2]})
    for new, like in ((before, source), (inner, result)):
        batch, channels, *size = shape_of(like)
        new.outputs[0].shape, new.outputs[0].type = ir.Shape([batch, *size, channels]), result.type
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [before, inner, after], [result], after.outputs)
