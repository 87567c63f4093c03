"""Compares a converted node with the reference, on the same inputs.

Node by node, float noise cannot flip a code and spread through the network, so the tolerance can be tight.
"""

import math

import numpy as np

from core import VerificationError
from core_plugin_qonnx.importer import reference
from core_plugin_qonnx.importer.file import QONNX, Node

_SUMS_OF_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization")
_SUMS = ("Add", "Sub", "Sum", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")


def verify(node: Node, inputs: reference.Arrays, expected: np.ndarray, actual: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise _differs(node, f"the shape {actual.shape}, and the file {expected.shape}")
    tolerance = (1e-6 if node.domain == QONNX else 1e-4) * _size(expected) + _cancellation(node, inputs)
    agrees = np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    if node.domain == QONNX and not agrees.all():
        low, high = _within_noise(node, inputs)
        agrees |= (low - tolerance <= actual) & (actual <= high + tolerance)
    if not agrees.all():
        place = np.argmin(agrees)
        raise _differs(node, f"{actual.flat[place]:.7g} where the file gives {expected.flat[place]:.7g}")


def _size(x: np.ndarray | None) -> float:
    return 0.0 if x is None else float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _cancellation(node: Node, inputs: reference.Arrays) -> float:
    """The noise of a sum goes by its terms, which can be far larger than its result."""
    if node.op in _SUMS_OF_PRODUCTS:
        return 1e-5 * math.prod(map(_size, inputs[:2]))
    return 1e-5 * _size(inputs[0]) if node.op in _SUMS else 0.0


def _within_noise(node: Node, inputs: reference.Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest result of a quantizer, if its input moves by the rounding of `x / scale + zero`."""
    x, scale, *others = (np.float32(0) if each is None else each for each in inputs)
    zero_point = others[0] if others and node.op != "FloatQuant" else 0
    noise = np.float32(4e-7) * (np.abs(x) + np.abs(scale * zero_point)).astype(np.float32)
    below, above = (reference.run(node, [x + side * noise, *inputs[1:]])[0] for side in (-1, 1))
    return np.minimum(below, above), np.maximum(below, above)


def _differs(node: Node, difference: str) -> VerificationError:
    remedy = "Export the model with another form of this operator, and report the file to core-quant."
    return VerificationError(f"its imported form gives {difference}.", remedy, node.label)
