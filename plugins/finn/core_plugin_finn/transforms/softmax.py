"""Keeps a softmax in software."""

import onnx_ir as ir


class SoftmaxOnHost(ir.passes.InPlacePass):
    """finn-plus builds a Softmax along the last axis, whatever its `axis` says. It leaves Exp and LogSoftmax alone."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = [node for node in model.graph if node.op_type == "Softmax"]
        for node in nodes:
            logarithm = ir.node("LogSoftmax", node.inputs, dict(node.attributes))
            logarithm.outputs[0].shape, logarithm.outputs[0].type = node.outputs[0].shape, node.outputs[0].type
            node.prepend(logarithm)
            node.op_type = "Exp"
            node.attributes.clear()
            node.replace_input_with(0, logarithm.outputs[0])
        return ir.passes.PassResult(model, modified=bool(nodes))
