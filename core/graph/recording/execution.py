"""Runs a recorded graph, node by node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from core.graph.recording.recorder import run
from core.nn import QuantLayer
from core.tensor.nesting import map_leaves
from core.tensor.quant_tensor import plain

Values = dict[fx.Node, Any]


def execute(graph: fx.Graph, inputs: Sequence[Tensor], step: Callable[[fx.Node, Values], Any] | None = None) -> Values:
    """Every node's value. `step` stands in for `evaluate`."""
    values: Values = dict(zip(input_nodes(graph), inputs, strict=True))
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            values[node] = (step or evaluate)(node, values)
    return values


def evaluate(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """A node's value, as a QuantTensor wherever its grid is known."""
    if node.op == "get_attr":
        return node.meta["value"]
    args, kwargs = arguments(node, values)
    if node.op == "call_function":
        assert callable(node.target)
        return run(node.target, args, kwargs)
    layer = node.meta["layer"]
    # torch's stateless layers are thin calls of functions, which know whether they keep a grid.
    stateless = type(layer).__module__.startswith("torch.") and next(layer.parameters(), None) is None
    if not (stateless or isinstance(layer, QuantLayer)):
        args, kwargs = map_leaves(plain, (args, kwargs))
    return layer(*args, **kwargs)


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
