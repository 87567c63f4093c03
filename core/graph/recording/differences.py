"""Compares two recordings of one model, to find what either has baked in."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from core.graph.notes import annotate, notes
from core.graph.objects import Opaque
from core.graph.wrappers import guard
from core.tensor.nesting import leaves, map_leaves


def first_difference(a: fx.Graph, b: fx.Graph, sizes: tuple[int, int] | None = None) -> fx.Node | None:
    """The first node of `a` that `b` does not repeat, unless a guard comes before it that went the other way.

    Numbers in the ratio of `sizes` count as repeated.
    """
    for node, twin in _pairs(a, b):
        if node.target is guard and twin.target is guard and node.args[3] != twin.args[3]:
            return None
        ours, theirs = (leaves((x.args, x.kwargs)) for x in (node, twin))
        same_call = (node.op, notes(node).name, len(ours)) == (twin.op, notes(twin).name, len(theirs))
        if not same_call or not all(_alike(x, y, sizes) for x, y in zip(ours, theirs, strict=True)):
            return node
        if node.op == "get_attr" and not notes(node).is_state:
            x, y = notes(node).value, notes(twin).value
            if x.shape != y.shape or (type(x) is type(y) is Tensor and not torch.equal(x, y)):
                return node
    return None


def line_near(node: fx.Node) -> str:
    """The line of a node or, if it has none, of the nearest one before it."""
    while node.op != "root" and notes(node).line in (None, "unknown line"):
        node = node.prev
    return notes(node).line or "unknown line"


def restore_size(graph: fx.Graph, other: fx.Graph, source: fx.Node, dim: int, sizes: tuple[int, int]) -> None:
    """`len(x)` gives a plain int. Where two recordings differ by a multiple of a size, reads that from `source`."""
    size, other_size = sizes
    for node, twin in list(_pairs(graph, other)):
        theirs = leaves((twin.args, twin.kwargs))
        if notes(node).name != notes(twin).name or len(theirs) != len(leaves((node.args, node.kwargs))):
            return

        def restore(value: Any, theirs: list[Any] = theirs) -> Any:
            counterpart = theirs.pop(0)
            if type(value) is not int or value == 0 or value % size or counterpart != value // size * other_size:
                return value
            read = annotate(graph.call_function(Tensor.size, (source, dim)), is_size=True, restored_dim=dim)
            if value == size:
                return read
            return annotate(graph.call_function(operator.mul, (read, value // size)), restored_dim=dim)

        with graph.inserting_before(node):
            node.args, node.kwargs = map_leaves(restore, (node.args, node.kwargs))


def _pairs(a: fx.Graph, b: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Graphs of two lengths differ at the latest where the shorter has its output."""
    return zip(*([node for node in graph.nodes if notes(node).restored_dim is None] for graph in (a, b)), strict=False)


def _alike(a: Any, b: Any, sizes: tuple[int, int] | None) -> bool:
    if isinstance(a, fx.Node | Opaque) or callable(a) or repr(a) == repr(b):
        return True
    return sizes is not None and type(a) is type(b) is int and a * sizes[1] == b * sizes[0]
