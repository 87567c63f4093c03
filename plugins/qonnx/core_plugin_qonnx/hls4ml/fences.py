"""Keeps hls4ml's optimizer from the rewrites that it gets wrong.

It turns a scale that is no power of two into layers of their own, moves those down the graph, and merges a quantizer
into the layer before it. Each of these counts on a tensor with one reader, which takes it as its first input.
"""

import itertools

import numpy as np
import onnx_ir as ir

from core_plugin_qonnx.placeholders import DOMAIN

_FENCE = {"scale": 2.0**-32, "zero_point": 0.0, "bits": 64.0}
_JOINS = ("Add", "Sub", "Mul", "Concat")


class Fences(ir.passes.InPlacePass):
    """Puts a cast too wide to change anything wherever that does not hold. hls4ml moves nothing across it."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, numbers = model.graph, itertools.count()
        nodes = [node for node in graph if not _is_constant(node.outputs[0])]
        has_scales = any(_is_scaled_quant(node) or (node.op_type == "Mul" and _has_constant(node)) for node in nodes)
        for node in nodes:
            result = node.outputs[0]
            if _needs_fence(node, has_scales):
                uses, fence = list(result.uses()), _fence(graph, result, next(numbers))
                graph.insert_after(node, fence)
                for use in uses:
                    use.node.replace_input_with(use.idx, fence.outputs[0])
        for node in nodes:
            source = node.inputs[0]
            if _is_scaled_quant(node) and source is not None and _is_forked(source):
                fence = _fence(graph, source, next(numbers))
                graph.insert_before(node, fence)
                node.replace_input_with(0, fence.outputs[0])
        model.opset_imports.setdefault(DOMAIN, 1)
        return ir.passes.PassResult(model, modified=next(numbers) > 0)


def _needs_fence(node: ir.Node, has_scales: bool) -> bool:
    result = node.outputs[0]
    is_left_alone = node.op_type in ("MaxPool", "Reshape", "DebugMarker", "Quant") and not _is_scaled_quant(node)
    if is_left_alone or (node.op_type in _JOINS and not _has_constant(node)) or not result.uses():
        return False
    if _is_forked(result) or (has_scales and any(use.idx > 0 for use in result.uses())):
        return True
    # A factor that comes to 1 is folded into a convolution, which fails on its shape.
    reads_constant = any(reader.op_type in _JOINS and _has_constant(reader) for reader in result.consumers())
    return node.op_type == "Conv" and (has_scales or reads_constant)


def _fence(graph: ir.Graph, source: ir.Value, number: int) -> ir.Node:
    operands = [
        ir.val(f"fence_{number}.{name}", ir.DataType.FLOAT, [], const_value=ir.tensor(np.float32(value)))
        for name, value in _FENCE.items()
    ]
    for operand in operands:
        graph.register_initializer(operand)
    attributes: dict[str, int | str] = {"signed": 1, "narrow": 0, "rounding_mode": "ROUND"}
    node = ir.node("Quant", [source, *operands], attributes, domain=DOMAIN)
    node.outputs[0].shape, node.outputs[0].type = source.shape, source.type
    return node


def _is_forked(value: ir.Value) -> bool:
    return len(value.uses()) + value.is_graph_output() > 1


def _is_constant(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    if producer is not None and producer.op_type == "Quant":
        value = producer.inputs[0]
    return value is None or value.is_initializer()


def _has_constant(node: ir.Node) -> bool:
    return any(map(_is_constant, node.inputs))


def _is_scaled_quant(node: ir.Node) -> bool:
    scale = node.inputs[1] if node.op_type == "Quant" else None
    return scale is not None and scale.const_value is not None and bool(np.frexp(scale.const_value.numpy())[0] != 0.5)
