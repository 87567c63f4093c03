"""Keeps ONNX Runtime from fusing what it would compute differently, or more slowly."""

import math

import numpy as np
import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_node, constant, operand, source
from core_plugin_standard.transforms.patterns import (
    CLAMPS,
    DQ,
    SELECTIONS,
    Q,
    code_type,
    has_integer_operands,
    is_kernel,
)

# ONNX Runtime moves quantizers across these, or removes them, before it looks for patterns.
_SEEN_THROUGH = CLAMPS | SELECTIONS | {"Slice", "Identity", "Dropout", "Cast", "Expand"}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FOLDED = {"BatchNormalization", "Add", "Mul", "Div"}
# Their integer kernels round after adding the output's zero point, which moves ties if it is odd.
_EXACT_WITH_EVEN_ZERO_POINT = {"Add", "Mul", "Sigmoid", "AveragePool"}
# QLinearAdd folds the zero points into one float32 term, which loses the finest input's bits at 2^16.
_MAX_ADD_RATIO = 2**12


class FenceInexactFusions(ir.passes.InPlacePass):
    """Puts a fence, a Sum of one input, into each `DequantizeLinear, operator, QuantizeLinear` not known to be exact.

    A default session rewrites such patterns without asking. It quantizes float weights and biases, merges two
    quantizers in a row into one with a new scale, and approximates Softmax. The fence changes no value, and unlike
    Identity it is not optimized away.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        places = [(node, 0) for node in model.graph if node.op_type == Q and _fuses_inexactly(node)]
        places += [(node, 1) for node in model.graph if _misreads_weights(node)]
        places += [(node, 0) for node in model.graph if _keeps_gemm_float(node)]
        for node, index in places:
            node.replace_input_with(index, add_node(node, "Sum", [node.inputs[index]]))
        return ir.passes.PassResult(model, modified=bool(places))


class KeepNormsApart(ir.passes.InPlacePass):
    """Writes the Add before a LayerNormalization as a Sum. As SkipLayerNormalization, they are 6 times slower."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        sums = [source(node) for node in model.graph if node.op_type == "LayerNormalization"]
        adds = [node for node in sums if node is not None and node.op_type == "Add"]
        for node in adds:
            node.op_type = "Sum"
        return ir.passes.PassResult(model, modified=bool(adds))


def _origin(node: ir.Node, index: int = 0) -> ir.Node | None:
    above = source(node, index)
    return _origin(above) if above is not None and above.op_type in _SEEN_THROUGH else above


def _merged_into(node: ir.Node) -> ir.Node | None:
    """The product with float weights into which ONNX Runtime may fold this batch norm or arithmetic with constants."""
    if node.op_type in _PRODUCTS:
        return node if _is_folded(operand(node, 1)) else None
    varying = [index for index in range(len(node.inputs)) if constant(node, index) is None]
    above = _origin(node, varying[0]) if node.op_type in _FOLDED and len(varying) == 1 else None
    return None if above is None else _merged_into(above)


def _is_folded(value: ir.Value | None) -> bool:
    """Whether the runtime works it out when it loads the file."""
    if value is None or (node := value.producer()) is None:
        return value is None or value.const_value is not None
    return node.op_type in ("Cast", "Sub", "Mul", "Reshape", "Concat", "Slice") and all(map(_is_folded, node.inputs))


def _fuses_inexactly(quantize: ir.Node) -> bool:
    node = _origin(quantize)
    if node is None or has_integer_operands(node) or is_kernel(node):
        return False
    node = _merged_into(node) or node
    if node.op_type == DQ:
        return not all(np.array_equal(constant(node, index), constant(quantize, index)) for index in (1, 2))  # type: ignore[arg-type]
    origins = [_origin(node, index) for index in range(len(node.inputs))]
    if not any(map(code_type, origins)):
        return False
    if node.op_type == "Concat":  # its kernel has a table for each input, made as QuantizeLinear would make it
        return False
    zero_point = constant(quantize, 2)
    if node.op_type not in _EXACT_WITH_EVEN_ZERO_POINT or zero_point is None or (zero_point % 2).any():
        return True
    scales = [constant(each, 1) for each in (quantize, *origins) if each is not None and each.op_type in (Q, DQ)]
    sizes = [float(size) for scale in scales if scale is not None for size in scale.flat]
    if node.op_type == "Add" and max(sizes) > _MAX_ADD_RATIO * min(sizes):
        return True
    # The kernel multiplies by the reciprocal of the window's area, which is exact only for a power of two.
    return math.prod(node.attributes.get_ints("kernel_shape", ())).bit_count() != 1


def _misreads_weights(node: ir.Node) -> bool:
    """Quantized weights in a product that must stay float.

    Untransposed ones give MatMulNBits, which rounds the input to 8 bits. Wide ones give a QGemm that cannot load.
    """
    if node.op_type not in ("MatMul", "Gemm") or has_integer_operands(node) or not code_type(_origin(node, 1)):
        return False
    return not node.attributes.get_int("transB", 0) or code_type(_origin(node)) is not None


def _keeps_gemm_float(node: ir.Node) -> bool:
    """A clamp with no QuantizeLinear behind it, after a Gemm that could be an integer kernel without it."""
    gemm = source(node)
    return node.op_type in CLAMPS and gemm is not None and gemm.op_type == "Gemm" and has_integer_operands(gemm)
