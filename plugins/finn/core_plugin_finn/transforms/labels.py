"""Turns Labels nodes into the TopK that FINN builds as a LabelSelect layer."""

import numpy as np
import onnx_ir as ir

from core_plugin_finn.transforms.graph import only_reader


class WriteTopK(ir.passes.InPlacePass):
    """A placeholder has one result, and TopK has two. Nothing reads the first.

    An output keeps TopK's shape: FINN's layer gives floats, on which a Reshape of integers would fail.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        nodes = [node for node in graph if node.op_type == "Labels"]
        for node in nodes:
            k = ir.val(f"{node.name}_k", const_value=ir.tensor(np.array([node.attributes["k"].as_int()], np.int64)))
            graph.register_initializer(k)
            top = ir.node("TopK", [node.inputs[0], k], {"axis": -1, "largest": 1, "sorted": 1}, num_outputs=2)
            top.outputs[0].dtype, top.outputs[0].shape = ir.DataType.FLOAT, node.outputs[0].shape
            ir.convenience.replace_nodes_and_values(graph, node, [node], [top], node.outputs, top.outputs[1:])
            while (last := only_reader(top.outputs[1])) is not None and last.op_type in ("Reshape", "Identity"):
                if not last.outputs[0].is_graph_output():
                    break
                name = last.outputs[0].name
                last.outputs[0].replace_all_uses_with(top.outputs[1], replace_graph_outputs=True)
                graph.remove(last, safe=True)
                top.outputs[1].name = name
        return ir.passes.PassResult(model, modified=bool(nodes))
