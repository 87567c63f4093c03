"""What each input of a model can hold, judging by the example, the calibration data and the graph."""

import enum
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor, fx, nn

from core.graph.recording.execution import Values, evaluate, execute, input_nodes
from core.graph.recording.recorder import function_name
from core.graph.recording.replay import scrambled, value_range
from core.graph.sites.examples import calibrated_ranges
from core.graph.sites.preparation import Prepared
from core.graph.sites.site import Site, unrounded
from core.tensor import Grid
from core.tensor.quant_tensor import exact

_MASKED = -1e4  # an additive mask holds this or less
_MOST_GROWTH = 1e6
_CASTS = ("to", "float", "long", "int", "type_as", "contiguous")
_SHAPING = ("view", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "repeat", "transpose", "__getitem__")


class Use(enum.Enum):
    VALUES = enum.auto()
    INDICES = enum.auto()  # or any other integers, such as lengths
    MASK = enum.auto()  # of 0 and 1, in any type
    ADDITIVE_MASK = enum.auto()


@attrs.frozen
class Domain:
    """The values of one input.

    Attributes:
        usual: The example's range.
        widest: The range that calibration or training saw, as far as it is known. It includes `usual`.
        grid: That of a quantizer that the input reaches with its values unchanged.
    """

    use: Use
    usual: tuple[float, float]
    widest: tuple[float, float]
    grid: Grid | None


def domains_of(prepared: Prepared) -> list[Domain]:
    example, seen = prepared.example.inputs, calibrated_ranges(prepared.trace.model)
    domains = []
    for name, x, node in zip(example.tree.names, example.tensors, input_nodes(prepared.trace.graph), strict=True):
        usual, grid = value_range(x), _first_grid(prepared, node)
        low, high = min(usual[0], seen.get(name, usual)[0]), max(usual[1], seen.get(name, usual)[1])
        use = Use.VALUES if grid is not None else _use_of(prepared, node, x, high)
        if use is Use.INDICES:
            low, high = min(low, 0), min(_table_sizes(prepared, node), default=high + 1) - 1
        domains.append(Domain(use, usual, (low, high), grid))
    if any(each.use is Use.VALUES and each.grid is None for each in domains):
        growth = _growth(prepared)
        return [_grown(each, growth) if each.use is Use.VALUES and each.grid is None else each for each in domains]
    return domains


def _use_of(prepared: Prepared, node: fx.Node, x: Tensor, highest: float) -> Use:
    is_binary = bool(((x == 0) | (x == 1)).all())
    if not x.is_floating_point():
        return Use.MASK if is_binary and highest <= 1 and not any(_table_sizes(prepared, node)) else Use.INDICES
    if _masks_attention(prepared, node) or ((x <= _MASKED).any() and ((x == 0) | (x <= _MASKED)).all()):
        return Use.ADDITIVE_MASK
    is_first = node is input_nodes(node.graph)[0]  # where ones or zeros are a dummy for real values
    return Use.MASK if is_binary and not is_first and highest <= 2 else Use.VALUES


def _first_grid(prepared: Prepared, node: fx.Node) -> Grid | None:
    for user in node.users:
        site = prepared.sites.get(user)
        if site is not None and site.selects:
            grid = site.output_grid if site.quantizes else _first_grid(prepared, user)
            if grid is not None and grid.dynamic is None:
                return grid
    return None


def _name(site: Site) -> str:
    return type(site.layer).__name__ if site.function is None else function_name(site.function)


def _readers(prepared: Prepared, node: fx.Node, through: tuple[str, ...] = ()) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each node that does more than cast or rearrange the value, with its argument that holds the value."""
    for user in node.users:
        site = prepared.sites.get(user)
        is_first = bool(user.args) and user.args[0] is node
        if site is not None and (_name(site) in through or (is_first and _name(site) in (*_CASTS, *_SHAPING))):
            yield from _readers(prepared, user, through)
        elif site is not None:
            yield user, node


def _table_sizes(prepared: Prepared, node: fx.Node) -> Iterator[int]:
    for reader, _ in _readers(prepared, node):
        site = prepared.sites[reader]
        if isinstance(site.layer, nn.Embedding | nn.EmbeddingBag):
            yield site.layer.num_embeddings
        elif _name(site) == "embedding":
            yield site.input_shapes[1][0]


def _masks_attention(prepared: Prepared, node: fx.Node) -> bool:
    def is_mask(reader: fx.Node, argument: fx.Node) -> bool:
        name = _name(prepared.sites[reader]).lower()
        return "softmax" in name or ("attention" in name and argument not in reader.args[:3])

    readers = list(_readers(prepared, node, ("add", "__add__", "__radd__", "QuantEltwiseAdd")))
    return node is not input_nodes(node.graph)[0] and bool(readers) and all(is_mask(*each) for each in readers)


def _growth(prepared: Prepared) -> float:
    """How many times larger than the example the inputs must be to fill the first quantizers. Training saw such."""
    graph, growth = prepared.trace.graph, 1.0
    unrounded_nodes, first = set(input_nodes(graph)), set[fx.Node]()
    for node in graph.nodes:
        if not unrounded_nodes.isdisjoint(node.all_input_nodes):
            (first if node in prepared.sites and prepared.sites[node].quantizes else unrounded_nodes).add(node)

    def step(node: fx.Node, values: Values) -> object:
        nonlocal growth
        grid = prepared.sites[node].output_grid if node in first else None
        largest = (
            float(exact(unrounded(node, values)).abs().max()) if grid and grid.is_uniform and not grid.dynamic else 0.0
        )
        if grid is not None and 0 < largest < torch.inf:
            growth = max(growth, max(map(abs, grid.step_range)) * float(grid.scale.max()) / largest)
        return evaluate(node, values)

    example = prepared.trace.example
    tensors = [
        new if x.is_floating_point() and not x.any() else x
        for x, new in zip(example.cloned().tensors, scrambled(example).tensors, strict=True)
    ]
    run = execute(graph, tensors, step)
    try:
        run.run(max((run.nodes.index(node) + 1 for node in first), default=0))
    except (RuntimeError, IndexError, ValueError):  # the model is particular about its inputs
        return 1.0
    return min(growth, _MOST_GROWTH)


def _grown(domain: Domain, growth: float) -> Domain:
    (low, high), widest = domain.usual, domain.widest
    return attrs.evolve(domain, widest=(min(low * growth, widest[0]), max(high * growth, widest[1])))
