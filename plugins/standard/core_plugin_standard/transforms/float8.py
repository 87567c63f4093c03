"""What a file with FP8 Q/DQ needs beside those nodes."""

from collections.abc import Sequence

import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_node, constant
from core_plugin_standard.transforms.patterns import DQ, Q

_OPSET = 19  # it adds types and options to 18, and changes nothing


class AdmitFloat8(ir.passes.InPlacePass):
    """Raises the opset, and fences each activation's Q/DQ: the runtime would treat its codes as integers."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        pairs = [node for node in model.graph if node.op_type in (Q, DQ) and _is_float8(node.inputs[2:])]
        for node in pairs:
            if node.op_type == Q:
                node.replace_input_with(0, add_node(node, "Sum", [node.inputs[0]]))
            elif constant(node, 0) is None:
                result = node.outputs[0]
                fence = add_node(node, "Sum", [add_node(node, DQ, list(node.inputs))])
                fence.name, fence.type, fence.shape, result.name = result.name, result.type, result.shape, None
                result.replace_all_uses_with(fence, replace_graph_outputs=True)
                model.graph.remove(node, safe=True)
        if is_needed := _is_float8(list(model.graph.initializers.values())):
            model.opset_imports[""] = max(model.opset_imports[""], _OPSET)
        return ir.passes.PassResult(model, modified=is_needed)


def _is_float8(values: Sequence[ir.Value | None]) -> bool:
    return any(x is not None and x.dtype is not None and x.dtype.name.startswith("FLOAT8") for x in values)
