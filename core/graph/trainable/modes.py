"""Joins the recordings of training mode and eval mode into one graph.

Where the two make the same call with other arguments, a `by_mode` node chooses between them. A call that only one of
them makes runs `only_when` that mode is on. Both kinds of node have a `flag`: the module whose mode decides.
"""

import difflib
import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import fx

from core.graph.notes import annotate, notes, origin_of
from core.graph.objects import Opaque
from core.graph.recording.recorder import function_name
from core.graph.runtime import by_mode
from core.tensor.nesting import leaves, map_leaves


def merged(training: fx.Graph, evaluating: fx.Graph, switches: Collection[str]) -> fx.Graph:
    """`switches` are the paths of the modules whose mode differed between the two runs."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copied(value: Any) -> Any:
        return map_leaves(lambda x: copies[x] if isinstance(x, fx.Node) else x, value)

    def either(a: Any, b: Any, reader: fx.Node) -> Any:
        if isinstance(a, tuple | list) and type(a) is type(b) and len(a) == len(b):
            items = [either(x, y, reader) for x, y in zip(a, b, strict=True)]
            return tuple(items) if isinstance(a, tuple) else items
        if isinstance(a, dict) and isinstance(b, dict) and list(a) == list(b):
            return {key: either(a[key], b[key], reader) for key in a}
        if _same(a, b):
            return b
        return annotate(graph.call_function(by_mode, (None, a, b)), name=notes(reader).name, **origin_of(reader))

    for a, b in _aligned(list(training.nodes), list(evaluating.nodes)):
        node = b or a
        assert node is not None
        calls = [copied((tuple(x.args), dict(x.kwargs))) for x in (a, b) if x is not None]
        args, kwargs = either(calls[0], calls[-1], node)
        new = graph.create_node(node.op, node.target, args, kwargs, name=node.name)
        annotate(new, node, has_effect=any(notes(x).has_effect for x in (a, b) if x is not None))
        if (a is None or b is None) and node.op != "get_attr":
            notes(new).only_when = b is None
        copies.update({x: new for x in (a, b) if x is not None})
    _assign_flags(graph, switches)
    return graph


def in_eval(value: Any) -> Any:
    """What an argument is in eval mode."""
    return in_eval(value.args[2]) if is_choice(value) else value


def is_choice(value: Any) -> bool:
    return isinstance(value, fx.Node) and value.target is by_mode


def _aligned(a: list[fx.Node], b: list[fx.Node]) -> Iterator[tuple[fx.Node | None, fx.Node | None]]:
    """Any pairing that keeps both orders is right. A good one leaves few nodes alone."""
    keys = _keys(a[:-1]), _keys(b[:-1])
    blocks = [("equal", 0, len(a) - 1, 0, len(b) - 1)]
    if keys[0] != keys[1]:
        blocks = list(difflib.SequenceMatcher(None, *keys, autojunk=False).get_opcodes())
    for tag, a_start, a_end, b_start, b_end in blocks:
        if tag == "equal":
            yield from zip(a[a_start:a_end], b[b_start:b_end], strict=True)
        else:
            yield from ((node, None) for node in a[a_start:a_end])
            yield from ((None, node) for node in b[b_start:b_end])
    yield a[-1], b[-1]


def _keys(nodes: list[fx.Node]) -> list[Hashable]:
    keys: dict[fx.Node, Hashable] = {}
    for node in nodes:
        target: Any = node.target
        what = (function_name(target), getattr(target, "args", target)) if callable(target) else target
        if node.op == "get_attr" and not notes(node).is_state:
            value = notes(node).value
            what = (value.shape, value.dtype, value.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        # Arithmetic on sizes has no name, and goes by what it is computed from.
        place = notes(node).name or hash(tuple(keys[source] for source in node.all_input_nodes))
        keys[node] = (node.op, what, place, len(node.args), tuple(node.kwargs))
    return list(keys.values())


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Opaque) and isinstance(b, Opaque):
        return repr(a.value) == repr(b.value)
    return a is b or (type(a) is type(b) and not isinstance(a, fx.Node) and repr(a) == repr(b))


def _assign_flags(graph: fx.Graph, switches: Collection[str]) -> None:
    """Nodes that need one another must run together, so they share the flag of the module that holds them all."""
    pending = dict.fromkeys(node for node in graph.nodes if notes(node).only_when is not None or is_choice(node))
    while pending:
        group = [pending.popitem()[0]]
        for node in group:
            sources = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]
            near = [x for x in sources if notes(x).only_when is not None]
            for other in (*near, *(node.users if notes(node).only_when is not None else ())):
                if other in pending:
                    del pending[other]
                    group.append(other)
        placed = [node for node in group if notes(node).scope is not None]
        deciding = [x for x in placed if notes(x).only_when is not None] or placed
        scopes = [str(notes(node).scope).split(".") for node in deciding]
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*scopes, strict=False))
        path = ".".join(names[0] for names in shared)
        while path and path not in switches:
            path = path.rpartition(".")[0]
        for node in group:
            notes(node).flag = path
