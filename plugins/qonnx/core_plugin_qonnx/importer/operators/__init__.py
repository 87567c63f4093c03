"""A converter for each operator. Importing a module here registers its own."""

from core_plugin_qonnx.importer.operators import elementwise, norms, pools, quantizers, resizing, shapes, weights
from core_plugin_qonnx.importer.operators.call import CONVERTERS, Call, Operand
from core_plugin_qonnx.importer.operators.shapes import transposed

__all__ = [
    "CONVERTERS",
    "Call",
    "Operand",
    "elementwise",
    "norms",
    "pools",
    "quantizers",
    "resizing",
    "shapes",
    "transposed",
    "weights",
]
