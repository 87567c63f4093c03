"""Runs PyXIR's dialect, whose nodes carry their positions."""

from typing import Any

import numpy as np
import onnx

from core import UnsupportedError
from core_plugin_pyxir.simulator.host import REMEDY, attributes_of, entered, on_the_cpu, readers_in, real
from core_plugin_pyxir.simulator.operators import OPERATORS, Fixed, Illegal, leaky, to_position


def run(model: onnx.ModelProto, constants: dict[str, np.ndarray], values: dict[str, Any]) -> dict[str, np.ndarray]:
    graph = model.graph
    as_codes = any((entry.key, entry.value) == ("weights", "codes") for entry in model.metadata_props)
    readers = readers_in(graph)
    for node in graph.node:
        given = [constants[name] if name in constants else values[name] for name in node.input]
        if node.domain != "pyxir":
            values.update(zip(node.output, on_the_cpu(model, node, given), strict=True))
            continue
        is_unrounded = [(each.domain, each.op_type) for each in readers[node.output[0]]] == [("pyxir", "LeakyRelu")]
        try:
            values[node.output[0]] = _on_the_dpu(node, given, as_codes, is_unrounded)
        except Illegal as error:
            raise UnsupportedError(f"its {node.op_type} {error}.", REMEDY, node.output[0]) from None
    return {name: real(value) for name, value in values.items()}


def _on_the_dpu(node: onnx.NodeProto, given: list[Any], as_codes: bool, is_unrounded: bool) -> Fixed:
    attributes = attributes_of(node)
    names = [name.decode() for name in attributes.pop("vai_quant", [])]
    pairs = {name.removeprefix("vai_quant_"): attributes.pop(name) for name in names}
    if "in" not in pairs or any(bits != 8 for numbers in pairs.values() for bits in numbers[::2]):
        raise Illegal("lacks 8-bit positions")
    positions = {kind: numbers[1::2] for kind, numbers in pairs.items()}
    output = positions.get("out", [None])[0]
    if node.op_type == "LeakyRelu":
        if not isinstance(given[0], Fixed) or not given[0].is_sum or abs(attributes["alpha"] - 0.1) > 1e-6:
            raise Illegal("is not one of slope 0.1 that alone reads a convolution")
        return to_position(leaky(given[0]), output)
    if node.op_type not in OPERATORS:
        raise Illegal("is no operator of the DPU")
    if node.op_type.endswith("Pool") and len(set(attributes.get("pads", ()))) > 1:
        raise Illegal("has an unequal padding, which PyXIR does not read right")
    operands = [entered(x, position) for x, position in zip(given, positions["in"], strict=False)]
    for x, kind in zip(given[len(operands) :], ("weights", "biases"), strict=False):
        operands.append(_stored(x, positions[kind][0], as_codes or x.dtype.kind == "i"))
    result = OPERATORS[node.op_type](*operands, output=output, **attributes)
    return result if output is None or (is_unrounded and result.is_sum) else to_position(result, output)


def _stored(x: np.ndarray, position: int, as_codes: bool) -> Fixed:
    steps = x if as_codes else np.ldexp(x, position)
    codes = steps.clip(-128, 127).astype("int64")
    if (codes != steps).any():
        raise Illegal(f"has a constant that is no 8-bit code at position {position}")
    return Fixed(codes, position)
