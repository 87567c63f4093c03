"""Keeps qonnx's conversion to channels-last from miswiring an image that has several readers."""

import onnx_ir as ir

from core import UnsupportedError
from core_plugin_qonnx.hls4ml.sites import AS_IMAGE

_CONVERTED = ("Conv", "MaxPool", "BatchNormalization")


class ShieldForks(ir.passes.InPlacePass):
    """Gives each such reader a Transpose there and back, which the conversion cancels.

    It moves its own Transposes down past the first elementwise reader, and the other readers then get that one's
    result. It stops at a Transpose.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, count = model.graph, len(model.graph)
        for node in graph:
            _refuse_twins(node)
            _reshape_for_each_reader(node)
        images = [value for value in (*graph.inputs, *[node.outputs[0] for node in graph]) if len(_shape(value)) > 2]
        if any((producer := value.producer()) is not None and producer.op_type in _CONVERTED for value in images):
            for value in images:
                uses = list(value.uses())
                for use in uses if len(uses) + value.is_graph_output() > 1 else []:
                    if use.node.op_type not in (*_CONVERTED, "DebugMarker"):
                        _require_image(value)
                        pair = _there_and_back(value)
                        graph.insert_before(use.node, pair)
                        use.node.replace_input_with(use.idx, pair[-1].outputs[0])
        return ir.passes.PassResult(model, modified=len(graph) > count)


def _refuse_twins(node: ir.Node) -> None:
    if node.op_type in ("Add", "Sub", "Mul", "Concat") and node.inputs[0] is node.inputs[1]:
        remedy = "Pass one of the two through a QuantIdentity of its own. For `x + x`, write `2 * x`."
        name = (node.outputs[0].name or "").removesuffix("/output")
        raise UnsupportedError("it reads one tensor twice, which qonnx's cleanup cannot wire.", remedy, name)


def _reshape_for_each_reader(node: ir.Node) -> None:
    """The conversion folds a flatten into the linear layer after it, and leaves any other reader without it."""
    result = node.outputs[0]
    if node.op_type == "Reshape" and len(_shape(result)) == 2:
        uses = [use for use in result.uses() if use.node.op_type != "DebugMarker"]
        for use in uses if result.is_graph_output() else uses[1:]:
            own = ir.node("Reshape", node.inputs)
            own.outputs[0].shape, own.outputs[0].type = result.shape, result.type
            use.node.prepend(own)
            use.node.replace_input_with(use.idx, own.outputs[0])


def _require_image(value: ir.Value) -> None:
    """A sequence's two Transposes are the same, and the conversion would cancel them too early."""
    if len(_shape(value)) != 4:
        producer = value.producer()
        named = value if producer is None or "/" in (value.name or "") else producer.inputs[0] or value
        cause = "several layers read this sequence, which qonnx miswires when it turns it channels-last."
        raise UnsupportedError(cause, AS_IMAGE, (named.name or "").removesuffix("/output"))


def _there_and_back(value: ir.Value) -> list[ir.Node]:
    shape = _shape(value)
    there = ir.node("Transpose", [value], {"perm": [0, 2, 3, 1]})
    back = ir.node("Transpose", there.outputs, {"perm": [0, 3, 1, 2]})
    there.outputs[0].shape, back.outputs[0].shape = ir.Shape([shape[0], *shape[2:], shape[1]]), value.shape
    there.outputs[0].type = back.outputs[0].type = value.type
    return [there, back]


def _shape(value: ir.Value) -> tuple[int, ...]:
    return () if value.shape is None else value.shape.numpy()
