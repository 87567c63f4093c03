"""Keeps max pools and reshapes on codes, on the way to a sum or a pool that runs as an integer kernel."""

import numpy as np
import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_node, constant, source
from core_plugin_standard.transforms.patterns import DQ, SELECTIONS, Q, code_type, is_kernel


class DequantizeLate(ir.passes.InPlacePass):
    """Turns `DQ, MaxPool, Add` into `MaxPool, DQ, Add`. A reader that quantized the values again takes the codes."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        kernels = [node for node in model.graph if is_kernel(node)]
        moved = [_sink(source(node, index)) for node in kernels for index in range(len(node.inputs))]
        pools = [node for node in model.graph if node.op_type == "MaxPool"]
        moved += [_sink(node) for node in pools if _is_forked(node)]
        return ir.passes.PassResult(model, modified=any(moved))


def _is_forked(pool: ir.Node) -> bool:
    """With several quantizers after it, as in ResNet-50's stem, the runtime would run it in float."""
    return sum(reader.op_type == Q for reader in pool.outputs[0].consumers()) > 1


def _sink(selection: ir.Node | None) -> bool:
    if selection is None or selection.op_type not in SELECTIONS or len(selection.outputs) > 1:
        return False
    _sink(source(selection))
    above, result = source(selection), selection.outputs[0]
    if above is None or code_type(above) != "uint8":
        return False
    codes = add_node(selection, selection.op_type, [above.inputs[0], *selection.inputs[1:]], **selection.attributes)
    values = add_node(selection, DQ, [codes, *above.inputs[1:]])
    values.name, values.type, values.shape, result.name = result.name, result.type, result.shape, None
    result.replace_all_uses_with(values, replace_graph_outputs=True)
    for reader in values.consumers():
        if reader.op_type == Q and all(np.array_equal(constant(reader, i), constant(above, i)) for i in (1, 2)):  # type: ignore[arg-type]
            reader.outputs[0].replace_all_uses_with(codes)
    return True
