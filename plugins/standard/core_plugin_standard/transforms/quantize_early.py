"""Brings each QuantizeLinear right behind the integer kernel whose result it quantizes."""

import numpy as np
import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_constant, add_node, constant, only_reader, operand, source
from core_plugin_standard.transforms.patterns import CLAMPS, SELECTIONS, Q, is_kernel


class QuantizeEarly(ir.passes.InPlacePass):
    """Moves a QuantizeLinear up across ReLU, Clip, max pooling and reshaping, all of which commute with rounding.

    Before: `Conv, Relu, MaxPool, Q`, which ONNX Runtime runs in float unless the zero point is 0.
    After: `Conv, Q, MaxPool, Clip`, with the last two on codes. The values at each DequantizeLinear are the same.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        moved = [_move(node) for node in list(model.graph) if node.op_type == Q]
        return ir.passes.PassResult(model, modified=any(moved))


def _move(quantize: ir.Node) -> bool:
    chain: list[ir.Node] = []  # from the quantizer upward
    while (above := source(chain[-1] if chain else quantize)) is not None and only_reader(above) is not None:
        if above.op_type not in SELECTIONS and _bounds(above) is None:
            break
        chain.append(above)
    scale, zero_point = constant(quantize, 1), constant(quantize, 2)
    if not chain or above is None or scale is None or zero_point is None or zero_point.dtype != np.uint8:
        return False
    if above.op_type not in ("Conv", "Gemm") and not is_kernel(above):
        return False
    codes = add_node(chain[-1], Q, [above.outputs[0], *quantize.inputs[1:]])
    limits = np.array([0, 255], np.float32)
    for node in reversed(chain):
        if (bounds := _bounds(node)) is not None:
            limits = limits.clip(*(np.rint(bounds / scale) + zero_point).clip(0, 255))
        else:
            codes = add_node(quantize, node.op_type, [codes, *node.inputs[1:]], **node.attributes)
    last = quantize
    narrowing = only_reader(quantize)
    if narrowing is not None and (bounds := _bounds(narrowing)) is not None:
        last, limits = narrowing, limits.clip(*bounds)
    if tuple(limits) != (0, 255):
        low, high = (add_constant(quantize, name, np.uint8(x)) for name, x in zip(("low", "high"), limits, strict=True))
        codes = add_node(quantize, "Clip", [codes, low, high])
    last.outputs[0].replace_all_uses_with(codes)
    assert isinstance(quantize.graph, ir.Graph)
    quantize.graph.remove({last, quantize, *chain}, safe=True)
    return True


def _bounds(node: ir.Node) -> np.ndarray | None:
    """The two limits of a ReLU, or of a Clip whose limits are constant."""
    if node.op_type not in CLAMPS:
        return None
    defaults = (0 if node.op_type == "Relu" else -np.inf, np.inf)
    given = [x if operand(node, index) is None else constant(node, index) for index, x in enumerate(defaults, 1)]
    return None if any(limit is None for limit in given) else np.array(given, np.float32)
