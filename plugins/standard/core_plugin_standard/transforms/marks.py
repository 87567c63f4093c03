"""Removes the marks on the inputs of dynamic quantizers, and remembers where they were."""

import onnx
import onnx_ir as ir

from core_plugin_standard.placeholders import MARKS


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
