"""Transforms of the finished file."""

import onnx

from core_plugin_qonnx.placeholders import DOMAIN


def import_version_for_trunc(model: onnx.ModelProto) -> None:
    """Under the domain's version 1, qonnx reads Trunc's six inputs as its five, and gives wrong numbers."""
    if any(node.op_type == "Trunc" and node.domain == DOMAIN for node in model.graph.node):
        next(opset for opset in model.opset_import if opset.domain == DOMAIN).version = 2
