"""Works round FINN's handling of a max pool with several readers."""

import onnx_ir as ir

from core_plugin_finn.placeholders import DOMAIN
from core_plugin_finn.transforms.graph import shape_of


class PoolForksChannelsLast(ir.passes.InPlacePass):
    """Writes such a pool as MaxPoolNHWC. FINN would rearrange it for its first reader alone, and break the others."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        pools = [node for node in graph if node.op_type == "MaxPool"]
        forks = [node for node in pools if len(node.outputs[0].uses()) + node.outputs[0].is_graph_output() > 1]
        for node in forks:
            source, result = node.inputs[0], node.outputs[0]
            before = ir.node("Transpose", [source], {"perm": [0, 2, 3, 1]})
            pool = ir.node("MaxPoolNHWC", before.outputs, dict(node.attributes), domain=DOMAIN)
            after = ir.node("Transpose", pool.outputs, {"perm": [0, 3, 1, 2]})
            for new, like in ((before, source), (pool, result)):
                batch, channels, *size = shape_of(like)
                new.outputs[0].shape, new.outputs[0].type = ir.Shape([batch, *size, channels]), result.type
            ir.convenience.replace_nodes_and_values(graph, node, [node], [before, pool, after], [result], after.outputs)
            model.opset_imports.setdefault(DOMAIN, 1)
        return ir.passes.PassResult(model, modified=bool(forks))
