"""Turns the marked step of a recurrent layer into a Scan, which takes any length."""

from typing import Any

import onnx_ir as ir

from core_plugin_standard.placeholders import MARKS
from core_plugin_standard.transforms.patterns import DQ


class ToScan(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        loops = [node for node in model.graph if (node.domain, node.op_type) == (MARKS, "Loop")]
        for loop in loops:
            _replace(model.graph, loop)
        for node in model.graph.all_nodes() if loops else ():  # in a small file, such notes are a tenth of the size
            for value in (value for value in node.outputs if not value.is_graph_output()):
                value.type, value.shape = None, None
        return ir.passes.PassResult(model, modified=bool(loops))


def _replace(graph: ir.Graph, loop: Any) -> None:
    sequence, step, *states = loop.inputs
    before, after = states[: len(states) // 2], states[len(states) // 2 :]
    marks, lasts = (
        [x.producer() for x in (*before, step)],
        [x for x in loop.outputs[0].consumers() if x.op_type == "Last"],
    )
    inputs = [ir.Value(name=f"{x.name}.inside", type=x.type) for x in (*before, step)]
    body = _between(graph, marks, loop)
    for old, new in zip((*before, step), inputs, strict=True):
        old.replace_all_uses_with(new)
    graph.remove(body)
    copy = ir.node("Identity", [after[0]], outputs=[ir.Value(name=f"{after[0].name}.kept", type=after[0].type)])
    inner = ir.Graph(inputs, [*after, copy.outputs[0]], nodes=[*body, copy], name=f"{loop.name}.step")
    directions = [loop.attributes.get_int("reverse")]
    options: dict[str, Any] = {
        "body": inner,
        "num_scan_inputs": 1,
        "scan_input_directions": directions,
        "scan_output_directions": directions,
    }
    scan = ir.node("Scan", [*[mark.inputs[0] for mark in marks[:-1]], sequence], options, num_outputs=len(before) + 1)
    loop.prepend(scan)
    for old, index in [*[(last, last.attributes.get_int("index")) for last in lasts], (loop, len(before))]:
        result, new = old.outputs[0], scan.outputs[index]
        new.name, new.type, new.shape, result.name = result.name, result.type, result.shape, None
        result.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove([loop, *lasts, *marks], safe=True)


def _between(graph: ir.Graph, marks: list[ir.Node], loop: ir.Node) -> list[ir.Node]:
    """In order, the nodes on the way from the marks to `loop`, and the DequantizeLinear nodes that they fuse with."""
    reached = set(marks)
    for node in graph:
        if node is loop:
            break
        reached.update([node] if not reached.isdisjoint(node.predecessors()) else [])
    fused = {above for node in reached - set(marks) for above in node.predecessors() if above.op_type == DQ}
    return [node for node in graph if node in reached | fused and node not in marks]
