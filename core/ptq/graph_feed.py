"""Feeds the layers of a model that can be recorded."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor, fx, nn

from core._torch import BatchNorm
from core.graph.notes import notes
from core.nn import QuantLayer
from core.nn.layer import Value
from core.nn.weighted import WeightedLayer
from core.ptq.batches import running
from core.ptq.feeds import Block, Feed
from core.ptq.holdout import Split
from core.ptq.originals import Originals
from core.ptq.outputs import float_tensors
from core.ptq.ownership import reader_counts
from core.ptq.walks import Route, Walk, routes_of

_LAYERS = range(2, 9)  # in a block
_CLASSES = 8192  # a last layer with more outputs, as a language model has, is a block of its own


class GraphFeed(Feed):
    """Each batch waits in front of the layer or the open block, as far as the cache holds it. The others start again.

    Raises `TraceError` if the model cannot be recorded.
    """

    def __init__(
        self, model: nn.Module, data: Split, originals: Originals, cache_bytes: int, routes: Sequence[Route] = ()
    ) -> None:
        super().__init__(model, data, originals, cache_bytes)
        self._routes = routes or routes_of(model, self.batches)
        self._waiting: dict[int, tuple[Walk, Walk]] = {}
        self._sizes: dict[int, int] = {}
        self._nodes = [node for route in dict.fromkeys(self._routes) for node in route.nodes]
        paths = [str(node.target) for node in self._nodes if isinstance(notes(node).layer, WeightedLayer)]
        self.layers = {path: model.get_submodule(path) for path in paths}  # type: ignore[misc]
        self._holders = reader_counts(model, self._nodes)
        self._spans = {route: _blocks_of(route) for route in dict.fromkeys(self._routes)}
        self.blocks = list(self._spans[self._routes[0]])

    def again(self, data: Split) -> Feed:
        known = dict(zip(map(id, self.batches), self._routes, strict=True))
        routes = [known[id(batch)] for batch in (*data.fit * (1 + data.variations), *data.held)]
        return GraphFeed(self.model, data, self.originals, self.cache_bytes, routes)

    def rewind(self) -> None:
        self._waiting.clear()

    def inputs(self, path: str, index: int) -> Iterator[tuple[Value, Tensor]]:
        route, layout = self._routes[index], self.layers[path].weight_layout
        positions = [at for at, node in enumerate(route.nodes) if node.op == "call_module" and node.target == path]
        if not positions:
            return
        span = None if self._open is None else self._spans[route].get(self._open, range(0))
        with running(self.model, self.batches[index], index):
            # What lies past that point is not settled yet.
            quantized, unquantized = (x.fork() for x in self._at(index, positions[0] if span is None else span.start))
            for position in positions:
                pair = quantized.input_at(position), unquantized.input_at(position)
                if pair[1].shape[layout.axis] != layout.inputs:
                    raise ValueError(f"`{path}` takes {layout.inputs} channels")
                yield pair

    def outputs(self, index: int, in_float: bool = False) -> list[Tensor]:
        route = self._routes[index]
        if self._open is None or (span := self._spans[route].get(self._open)) is None:
            return []
        with running(self.model, self.batches[index], index):
            values = self._at(index, span.start)[in_float].fork().run(span.stop)
        return float_tensors([values[node] for node in route.nodes[span.start : span.stop] if node in values])

    def _at(self, index: int, position: int) -> tuple[Walk, Walk]:
        """The quantized and the float model's walk."""
        walks, route = self._waiting.pop(index, None), self._routes[index]
        if walks is None or walks[0].position > position:
            batch = self.batch(index)
            walks = Walk(route, batch), Walk(route, batch, self.originals)
        if walks[0].position < position or index not in self._sizes:
            for walk in walks:
                walk.run(position)
            self._sizes[index] = sum(walk.size for walk in walks)
        if sum(self._sizes.values()) <= self.cache_bytes:
            self._waiting[index] = walks
        else:
            del self._sizes[index]
        return walks

    def is_waiting(self, index: int) -> bool:
        return index in self._waiting

    def norm_after(self, path: str) -> BatchNorm | None:
        layer_calls = [node for node in self._nodes if node.op == "call_module" and node.target == path]
        users = [user for node in layer_calls for user in node.users if not notes(user).is_size]
        norm = notes(users[0]).layer if users else None
        if not isinstance(norm, BatchNorm) or norm.running_mean is None:
            return None
        calls = {node for node in self._nodes if node.op == "call_module" and node.target == users[0].target}
        is_pair = set(users) == calls
        return norm if is_pair and len(users) == len(layer_calls) else None


def _blocks_of(route: Route) -> dict[Block, range]:
    """With the positions of their nodes. A block ends where the fewest tensors cross, as late as can be."""
    firsts: dict[str, int] = {}
    for position, node in enumerate(route.nodes):
        if isinstance(notes(node).layer, WeightedLayer):
            firsts.setdefault(str(node.target), position)
    paths, crossing = list(firsts), _crossing(route.nodes)
    gaps = [range(b, a, -1) for a, b in itertools.pairwise(firsts.values())]
    ends = [*[min(gap, key=crossing.__getitem__) for gap in gaps], len(route.nodes) - 1]
    widths = [*[crossing[end] for end in ends[:-1]], 1]
    has_large_head = any(
        notes(route.nodes[at]).layer.weight_layout.outputs > _CLASSES for at in [*firsts.values()][-1:]
    )
    blocks, first, start = {}, 0, 0
    while first < len(paths):
        limit = len(paths) - (has_large_head and first < len(paths) - 1)
        last = min((min(first + count, limit) - 1 for count in _LAYERS), key=widths.__getitem__)
        blocks[tuple(paths[first : last + 1])] = range(start, ends[last])
        first, start = last + 1, ends[last]
    return blocks


def _crossing(nodes: list[fx.Node]) -> list[int]:
    """For each position, how many values that quantization has touched were made before it and are still needed."""
    positions, touched, changes = {node: at for at, node in enumerate(nodes)}, set[fx.Node](), [0] * (len(nodes) + 1)
    for node in nodes:
        is_touched = isinstance(notes(node).layer, QuantLayer) or not touched.isdisjoint(node.all_input_nodes)
        readers = [positions[user] for user in node.users if not notes(user).is_size]
        if is_touched and readers and not notes(node).is_size:
            touched.add(node)
            changes[positions[node] + 1] += 1
            changes[max(readers) + 1] -= 1
    return list(itertools.accumulate(changes))
