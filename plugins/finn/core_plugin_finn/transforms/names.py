"""Gives the nodes with weights the names of their layers."""

import onnx_ir as ir

from core_plugin_finn.transforms.graph import site_after

MATRIX_OPS = ("MatMul", "Conv", "ConvTranspose")


class NameLayers(ir.passes.InPlacePass):
    """It runs before any pass that moves a node away from its site's result."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = [node for node in model.graph if node.op_type in MATRIX_OPS]
        for node in nodes:
            node.name = site_after(node)
        return ir.passes.PassResult(model, modified=bool(nodes))
