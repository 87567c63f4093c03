"""Runs a recorded graph, node by node."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch import fx

from core._torch import is_plain_layer
from core.graph.notes import notes
from core.graph.recording.recorder import run
from core.nn import QuantLayer
from core.tensor.nesting import map_leaves
from core.tensor.quant_tensor import plain

Values = dict[fx.Node, Any]
Step = Callable[[fx.Node, Values], Any]


def evaluate(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """A node's value, as a QuantTensor wherever its grid is known."""
    if node.op == "get_attr":
        return notes(node).value
    args, kwargs = arguments(node, values)
    if callable(node.target):
        return run(node.target, args, kwargs)
    layer = notes(node).layer
    if not (isinstance(layer, QuantLayer) or is_plain_layer(layer)):
        args, kwargs = map_leaves(plain, (args, kwargs))
    return layer(*args, **kwargs)


class Execution:
    """One run of some nodes, which can pause. A value is freed once its last reader has run.

    Attributes:
        values: Those that are still needed, from the given ones on.
        position: The index of the next node to run.
    """

    def __init__(self, nodes: Iterable[fx.Node], given: Values, step: Step = evaluate) -> None:
        self.nodes = [node for node in nodes if node not in given]
        self.values, self.position, self._step = dict(given), 0, step
        self._last_reader = {source: node for node in self.nodes for source in node.all_input_nodes}

    def steps(self, stop: int | None = None) -> Iterator[tuple[fx.Node, Any]]:
        """Runs the nodes before position `stop`, and yields each with its value."""
        for node in self.nodes[self.position : stop]:
            if node.op == "output":
                return
            self.values[node] = self._step(node, self.values)
            for source in node.all_input_nodes:
                if self._last_reader[source] is node:
                    del self.values[source]
            self.position += 1
            yield node, self.values[node]

    def run(self, stop: int | None = None) -> Values:
        """Runs the nodes before position `stop`, and returns the values that are left."""
        for _ in self.steps(stop):
            pass
        return self.values

    def outputs(self) -> list[Any]:
        values = self.run()
        return [values[node] for node in output_nodes(self.nodes[-1].graph)]

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.values = dict(self.values)
        return twin


def execute(graph: fx.Graph, inputs: Sequence[Any], step: Step = evaluate) -> Execution:
    """A run of the whole graph, which has not started yet."""
    return Execution(graph.nodes, dict(zip(input_nodes(graph), inputs, strict=True)), step)


def arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = map_leaves(lambda x: values[x] if isinstance(x, fx.Node) else x, (node.args, node.kwargs))
    return args, kwargs


def input_nodes(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def output_nodes(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def prune(graph: fx.Graph, keep: Callable[[fx.Node], bool] = lambda node: False) -> None:
    """Erases the nodes that no output depends on."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and not keep(node):
            graph.erase_node(node)
