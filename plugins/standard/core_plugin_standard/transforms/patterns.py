"""Recognises the patterns of a graph in QDQ form."""

import numpy as np
import onnx_ir as ir

from core_plugin_standard.transforms.graph import constant, operand, source

Q, DQ = "QuantizeLinear", "DequantizeLinear"
CLAMPS = {"Relu", "Clip"}
# Each output element is one of the input's, so these give the same codes before a quantizer as after it.
SELECTIONS = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}


class MarkKernels(ir.passes.InPlacePass):
    """Marks the sums and pools, by their results' names, for which the model computes what the integer kernel does."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in model.graph:
            node.meta["is_kernel"] = node.outputs[0].name in self._names
        return ir.passes.PassResult(model, modified=False)


def is_kernel(node: ir.Node) -> bool:
    return bool(node.meta.get("is_kernel"))


def code_type(node: ir.Node | None) -> str | None:
    """The integer type of a DequantizeLinear node."""
    zero_point = constant(node, 2) if node is not None and node.op_type == DQ else None
    return None if zero_point is None else zero_point.dtype.name


def has_integer_operands(node: ir.Node) -> bool:
    """Whether this is a Conv or a Gemm that one of ONNX Runtime's integer kernels computes exactly."""
    weight = source(node, 1)
    if node.op_type not in ("Conv", "Gemm") or weight is None or constant(weight, 0) is None:
        return False
    bias_fits = operand(node, 2) is None or code_type(source(node, 2)) == "int32"
    if not (code_type(source(node)) == "uint8" and code_type(weight) in ("int8", "uint8") and bias_fits):
        return False
    return node.op_type == "Gemm" or has_one_zero_point(weight)


def has_one_zero_point(node: ir.Node) -> bool:
    zero_point = constant(node, 2)
    return zero_point is None or len(np.unique(zero_point)) == 1
