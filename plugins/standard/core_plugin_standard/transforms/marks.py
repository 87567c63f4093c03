"""Removes the marks on the inputs of dynamic quantizers, and remembers where they were."""

from collections.abc import Collection
from typing import Any

import onnx
import onnx_ir as ir

from core_plugin_standard.placeholders import MARKS

_ROUNDING_STEPS = (
    "Flatten",
    "Abs",
    "ReduceMax",
    "ReduceMin",
    "Max",
    "Min",
    "Clip",
    "Neg",
    "Add",
    "Div",
    "QuantizeLinear",
)


class DropMarks(ir.passes.InPlacePass):
    """It comes after the passes that rename values."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[str, str] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        marks = [node for node in model.graph.all_nodes() if node.domain == MARKS]
        for mark in marks:
            source, graph = mark.inputs[0], mark.graph
            assert source is not None
            assert isinstance(graph, ir.Graph)
            if graph is model.graph:
                self._sources[str(mark.outputs[0].name)] = str(source.name)
            mark.outputs[0].replace_all_uses_with(source)
            graph.remove(mark, safe=True)
        if marks:
            _merge_repeats(model.graph, keep=set(self._sources.values()))
        model.opset_imports.pop(MARKS, None)
        return ir.passes.PassResult(model, modified=bool(marks))

    def with_readouts(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy in which those values have their names again, for verification."""
        if not self._sources:
            return model
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        copy.graph.node.extend(
            onnx.helper.make_node("Identity", [source], [name]) for name, source in self._sources.items()
        )
        return copy


def _merge_repeats(graph: ir.Graph, keep: Collection[str]) -> None:
    """Layers that read one tensor round it once. The runtime merges all such nodes but QuantizeLinear."""

    def key(x: ir.Value | None) -> Any:
        is_scalar = x is not None and x.const_value is not None and x.const_value.size == 1
        return (x.dtype, len(x.const_value.shape), x.const_value.tobytes()) if is_scalar else x  # type: ignore[union-attr]

    first: dict[Any, ir.Value] = {}
    for node in [node for node in graph if node.op_type in _ROUNDING_STEPS]:
        result, name = node.outputs[0], str(node.outputs[0].name)
        same = first.setdefault((node.op_type, repr(dict(node.attributes)), *map(key, node.inputs)), result)
        if same is not result and not (result.is_graph_output() or name in keep or name.endswith("/output")):
            result.replace_all_uses_with(same)
