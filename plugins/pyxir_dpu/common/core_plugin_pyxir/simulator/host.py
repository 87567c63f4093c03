"""The CPU's share of a file: its float nodes, and the way between its floats and the DPU's codes."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from core import ConfigError
from core_plugin_pyxir.simulator.operators import Fixed, Illegal

REMEDY = "Export the model again. The simulator runs only what the DPU can."


def readers_in(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def entered(x: Any, position: int) -> Fixed:
    """The runtime converts what comes from the CPU. Between two DPU nodes nothing does."""
    if not isinstance(x, Fixed) or x.is_sum:
        if np.isnan(real(x)).any():
            raise ConfigError("NaN reaches the DPU, which has no code for it.", "Remove it from the input.")
        codes = np.floor(np.ldexp(real(x), position, dtype="float64") + 0.5)
        return Fixed(codes.clip(-128, 127).astype("int64"), position)
    if x.position != position:
        raise Illegal(f"reads position {position} from a tensor at {x.position}")
    return x


def real(x: Any) -> np.ndarray:
    real: np.ndarray = np.ldexp(x.codes.astype("float64"), -x.position).astype("float32") if isinstance(x, Fixed) else x
    return real


def on_the_cpu(model: onnx.ModelProto, node: onnx.NodeProto, given: list[Any]) -> list[Any]:
    feeds = {name: real(x) for name, x in zip(node.input, given, strict=True) if name}
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    graph = onnx.helper.make_graph([node], "cpu", inputs, outputs)
    evaluator = ReferenceEvaluator(graph, opsets={each.domain: each.version for each in model.opset_import})
    with np.errstate(all="ignore"):
        return list(evaluator.run(None, feeds))
