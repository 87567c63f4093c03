"""Stores narrow weights several to a byte, for the kernels that read one byte each."""

from typing import Any

import numpy as np
import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_constant, add_node

_LEAST_SAVED = 1024  # bytes, since the nodes that unpack take some hundred


class PackWeights(ir.passes.InPlacePass):
    """The runtime unpacks them when it loads the file, before it chooses its kernels. It needs no newer opset."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        packed = [_pack(model.graph, value) for value in list(model.graph.initializers.values())]
        return ir.passes.PassResult(model, modified=any(packed))


def _pack(graph: ir.Graph, value: Any) -> bool:
    readers = value.consumers()
    if value.dtype not in (ir.DataType.INT8, ir.DataType.UINT8) or not readers or readers[0].op_type == "MatMulNBits":
        return False
    codes = value.const_value.numpy()
    if codes.size < _LEAST_SAVED:
        return False
    size, bits, lowest = min(_choices(codes), key=lambda choice: choice[0])
    if codes.size - size < _LEAST_SAVED:
        return False
    shifts, flat = np.arange(0, 8, bits, dtype=np.uint8)[:, None], (codes - lowest).astype(np.uint8).ravel()
    parts = np.pad(flat, (0, -flat.size % len(shifts))).reshape(len(shifts), -1)
    uses, first = list(value.uses()), graph[0]

    def node(op_type: str, x: ir.Value, *constants: Any, **attributes: Any) -> ir.Value:
        operands = [add_constant(first, f"{op_type}_{index}", each, value.name) for index, each in enumerate(constants)]
        return add_node(first, op_type, [x, *operands], value.name, **attributes)

    x = add_constant(first, "packed", np.bitwise_or.reduce(parts << shifts), value.name)
    x = node("BitwiseAnd", node("BitShift", x, shifts, direction="RIGHT"), np.uint8(2**bits - 1))
    x = x if parts.size == flat.size else node("Slice", node("Flatten", x, axis=0), *np.array([[0], [flat.size], [1]]))
    x = node(
        "Add", node("Cast", node("Reshape", x, np.array(codes.shape)), to=ir.DataType.INT32), lowest.astype(np.int32)
    )
    x = add_node(first, "Cast", [x], f"{value.name}.unpacked", to=value.dtype)
    for use in uses:
        use.node.replace_input_with(use.idx, x)
    return True


def _choices(codes: np.ndarray) -> list[tuple[float, int, np.ndarray]]:
    """The bytes, the width and the offsets: one for all, or one for each entry of the first or the last dimension."""
    found, dims = [], tuple(range(codes.ndim))
    for shared in (dims, dims[1:], dims[:-1]):
        lowest = codes.min(shared, keepdims=True).astype(np.int16)
        spread = int((codes.max(shared, keepdims=True) - lowest).max())
        bits = next(bits for bits in (1, 2, 4, 8) if spread < 2**bits)
        found.append((codes.size * bits / 8 + 4 * lowest.size, bits, lowest))
    return found
