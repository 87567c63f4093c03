"""Compares a file's values with the model's, site by site, on equal inputs."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from core.backend.verification import noise
from core.graph.recording.execution import Execution, Values, execute, input_nodes
from core.graph.sites.preparation import Prepared
from core.graph.sites.site import Site, unrounded
from core.kernels import ROUNDING
from core.nn.recurrence import Recurrence
from core.tensor import Grid, QuantTensor
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact, grid_of

_DYNAMIC_MARGIN = 0.01  # of a step, by which a value may move because noise has moved its scale


@attrs.frozen
class Difference:
    """How one node's value in the file differs from the model's."""

    node: fx.Node
    count: int = 0
    largest: float = 0.0
    moved: int = 0  # codes, on a grid coarse enough for one step to matter
    size: int = 0
    fault: str | None = None  # None where float noise explains it all


def hidden_states(prepared: Prepared) -> dict[fx.Node, Recurrence]:
    """The nodes that hold every step's state of a loop."""
    loops = {node: site.layer for node, site in prepared.sites.items() if isinstance(site.layer, Recurrence)}
    return {user: layer for node, layer in loops.items() for user in node.users if user.args[1:] == (0,)}


@contextlib.contextmanager
def _guided(prepared: Prepared, observed: Mapping[fx.Node, Tensor]) -> Iterator[None]:
    """Each step of a loop starts from the file's state, so that a code moved by noise does not spread over time."""
    loops = hidden_states(prepared)
    try:
        for node, layer in loops.items():
            layer._guide = observed.get(node)
        yield
    finally:
        for layer in loops.values():
            layer._guide = None


def compare(prepared: Prepared, inputs: Sequence[Tensor], observed: Mapping[fx.Node, Tensor]) -> list[Difference]:
    """Runs the model's graph, and at each `observed` node goes on from the file's value. Stops at the first fault."""
    graph, differences = prepared.trace.graph, list[Difference]()
    known: Values = dict(zip(input_nodes(graph), inputs, strict=True))  # the file's values, on their grids
    rounding: set[fx.Node] = set()  # the nodes whose own arithmetic may round
    noisy: set[fx.Node] = set()  # those whose value comes from such a node unchanged, and not from the file

    def step(node: fx.Node, values: Values) -> Any:
        site = prepared.sites.get(node)
        before = values[node] if node in values else unrounded(node, values)
        if site is not None and noise.may_round(site, before):
            rounding.add(node)
        hands_on_noise = site is not None and site.selects and not noisy.isdisjoint(node.all_input_nodes)
        is_noisy = node in rounding or hands_on_noise
        value = _quantized(site, before)
        grid = grid_of(value) if site and site.quantizes else None
        if node not in observed:
            noisy.update([node] if is_noisy and grid is None else [])
            return value
        slack = functools.partial(_slack, prepared, node, exact(before), known, rounding)
        differences.append(_judge(node, observed[node], exact(value), exact(before), slack, grid, is_noisy))
        known[node] = observed[node] if grid_of(value) is None else QuantTensor(observed[node], value.grid)
        return known[node]

    steps = itertools.chain((step(node, known) for node in input_nodes(graph)), execute(graph, inputs, step).steps())
    with _guided(prepared, observed):
        for _ in steps:
            if differences and differences[-1].fault:
                break
    return differences


def differing(a: Tensor, b: Tensor) -> Tensor:
    differs = a != b
    return differs & ~(a.isnan() & b.isnan()) if differs.any() else differs


def _slack(prepared: Prepared, last: fx.Node, before: Tensor, known: Values, rounding: Collection[fx.Node]) -> Tensor:
    """How far noise moves `before`, the unrounded value at `last`, on its way from the `known` nodes ahead of it."""
    needed = {last}
    for node in reversed(prepared.trace.graph.nodes):
        if node in needed and node not in known:
            needed.update(node.all_input_nodes)

    def step(generator: torch.Generator, sign: int, node: fx.Node, values: Values) -> Any:
        site = prepared.sites.get(node)
        if node in rounding:
            values = {source: noise.disturb(values[source], generator, sign) for source in node.all_input_nodes}
        result = unrounded(node, values)
        result = noise.disturb(result, generator, sign, site) if node in rounding else result
        return result if node is last else _quantized(site, result)

    nodes = [node for node in prepared.trace.graph.nodes if node in needed]
    draws = itertools.product(range(noise.DRAWS), (1, -1))
    steps = (functools.partial(step, torch.Generator().manual_seed(draw), sign) for draw, sign in draws)
    return noise.tolerance(before, (exact(Execution(nodes, known, each).run()[last]) for each in steps))


def _quantized(site: Site | None, value: Any) -> Any:
    if site is None or not site.quantizes or site.output_grid is None:
        return value
    if site.output_grid.dynamic is not None:
        return site.layer.act_quant(exact(value))  # type: ignore[union-attr, operator]
    return QuantTensor(snap(exact(value), site.output_grid), site.output_grid)


def _judge(
    node: fx.Node, found: Tensor, expected: Tensor, before: Tensor, measure: Any, grid: Grid | None, is_noisy: bool
) -> Difference:
    """`before` is the model's value before it is rounded to `grid`, and `measure` gives its float noise.

    Measuring is slow. If `before` `is_noisy`, it is done only where the least noise does not explain a difference.
    """
    if found.shape != expected.shape or found.dtype != expected.dtype:
        shapes = [f"{tuple(x.shape)} of {x.dtype}" for x in (found, expected)]
        return Difference(node, fault=f"the file gives {shapes[0]}, where the model gives {shapes[1]}.")
    differs = differing(found, expected)
    if not differs.any():
        return Difference(node)
    places = differs.flatten().nonzero()[:, 0]

    def pick(x: Tensor) -> Tensor:
        return x.expand(found.shape).take(places)

    theirs, ours, real = map(pick, (found, expected, before))
    gap = (theirs.double() - ours.double()).abs()
    zero_point = None if grid is None or grid.zero_point is None else pick(grid.zero_point)
    local = grid and attrs.evolve(grid, scale=pick(grid.scale), zero_point=zero_point, block=None)
    if local is not None and real.isnan().any():
        return Difference(node, fault="NaN reaches it. The model hands that on, but the file has no code for it.")

    def unexplained(slack: Tensor) -> Tensor:
        return ~(gap <= slack if local is None else _near_boundary(theirs, real, slack, local))

    if not (is_noisy and real.is_floating_point()) or unexplained(noise.least_tolerance(before, real)).any():
        wrong = unexplained(pick(slack := measure()))
        if wrong.any():
            worst = int(torch.where(wrong, gap.nan_to_num(torch.inf), -1).argmax())
            fault = (
                f"on equal inputs, {int(wrong.sum())} of {found.numel()} values differ by more than float noise "
                f"explains. At worst, the file gives {theirs[worst].item():.8g} and the model {ours[worst].item():.8g}"
            )
            if local is not None:
                step = local.scale[worst].item()
                fault += f", from {real[worst].item() / step:.8g} steps of {step:.8g}"
            return Difference(node, fault=fault + ".")
        if grid is not None and not slack.any() and (mode := _other_tie_rule(found, before, differs, grid)):
            return Difference(node, fault=f"on equal inputs, the file rounds {mode}, and the model {grid.rounding}.")
    moved = int((gap > local.scale / 2).sum()) if local is not None and local.bits <= 8 else 0
    return Difference(node, len(places), float(gap.max()), moved, found.numel())


def _other_tie_rule(found: Tensor, before: Tensor, differs: Tensor, grid: Grid) -> str | None:
    """Noise can move any one tie. It does not move exactly those that another rounding mode would."""
    if len(found[differs].unique()) < 3:
        return None
    grids = {mode: attrs.evolve(grid, rounding=mode) for mode in ROUNDING}
    return next((mode for mode, other in grids.items() if torch.equal(found, snap(before, other))), None)


def _near_boundary(found: Tensor, before: Tensor, slack: Tensor, grid: Grid) -> Tensor:
    """Where `found` is what `before`, moved by no more than `slack`, rounds to."""
    wobble = 0.0 if grid.power_of_two else 4 * noise.EPSILON  # scaling by anything else rounds too
    slack = slack + wobble * before.abs().nan_to_num(0.0, 0.0, 0.0)
    low, high = (snap((before + side * slack).to(before.dtype), grid) for side in (-1, 1))
    margin = wobble * found.abs() if grid.dynamic is None else _DYNAMIC_MARGIN * grid.scale
    allowed = ((found - low).abs() <= margin) | ((found - high).abs() <= margin)
    if grid.is_uniform:  # on a very fine grid, the noise spans several steps
        allowed |= (high - low > 1.5 * grid.scale) & (low < found) & (found < high)
    return allowed
