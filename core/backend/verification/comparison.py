"""Compares a file's values with the model's, site by site, on equal inputs."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from core.backend.verification import noise
from core.graph.recording.execution import Values, input_nodes
from core.graph.sites.preparation import Prepared
from core.graph.sites.site import Site, unrounded
from core.kernels import ROUNDING
from core.tensor import Grid, QuantTensor
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact, grid_of


@attrs.frozen
class Difference:
    """How one node's value in the file differs from the model's."""

    node: fx.Node
    count: int = 0
    largest: float = 0.0
    moved: int = 0  # codes, on a grid coarse enough for one step to matter
    size: int = 0
    fault: str | None = None  # None where float noise explains it all


def compare(prepared: Prepared, inputs: Sequence[Tensor], observed: Mapping[fx.Node, Tensor]) -> list[Difference]:
    """Runs the model's graph, and at each `observed` node goes on from the file's value. Stops at the first fault."""
    values: Values = dict(zip(input_nodes(prepared.trace.graph), inputs, strict=True))
    rounding: set[fx.Node] = set()
    differences = []
    for node in prepared.trace.graph.nodes:
        if node.op == "output":
            break
        site = prepared.sites.get(node)
        before = values[node] if node in values else unrounded(node, values)
        values[node] = _quantized(site, before)
        if site is not None and noise.may_round(site, before):
            rounding.add(node)
        if node in observed:
            found, grid = observed[node], grid_of(values[node])
            slack = functools.partial(_slack, prepared, node, exact(before), values, observed, rounding)
            differences.append(_judge(node, found, exact(before), slack, grid if site and site.quantizes else None))
            if differences[-1].fault:
                break
            values[node] = found if grid is None else QuantTensor(found, grid)
    return differences


def differing(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _slack(
    prepared: Prepared,
    last: fx.Node,
    before: Tensor,
    values: Values,
    observed: Collection[fx.Node],
    rounding: Collection[fx.Node],
) -> Tensor:
    """How far noise moves `before`, the unrounded value at `last`, on its way from the observed nodes ahead of it."""
    needed = {last}
    for node in reversed(prepared.sites):
        if node in needed:
            needed.update(source for source in node.all_input_nodes if source not in observed)
    results = []
    for draw, sign in itertools.product(range(noise.DRAWS), (1, -1)):
        generator, noisy, result = torch.Generator().manual_seed(draw), dict(values), before
        for node, site in prepared.sites.items():
            if node in needed:
                if node in rounding:
                    operands = {
                        source: noise.disturb(noisy[source], generator, sign) for source in node.all_input_nodes
                    }
                    result = noise.disturb(unrounded(node, operands), generator, sign, site)
                else:
                    result = unrounded(node, noisy)
                noisy[node] = _quantized(site, result)
        results.append(exact(result))
    return noise.tolerance(before, results)


def _quantized(site: Site | None, value: Any) -> Any:
    if site is None or not site.quantizes or site.output_grid is None:
        return value
    return QuantTensor(snap(exact(value), site.output_grid), site.output_grid)


def _judge(
    node: fx.Node, found: Tensor, before: Tensor, measure: Callable[[], Tensor], grid: Grid | None
) -> Difference:
    """`before` is the model's value before it is rounded to `grid`, and `measure` gives its float noise."""
    expected = before if grid is None else snap(before, grid)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        shapes = [f"{tuple(x.shape)} of {x.dtype}" for x in (found, expected)]
        return Difference(node, fault=f"the file gives {shapes[0]}, where the model gives {shapes[1]}.")
    differs = differing(found, expected)
    if not differs.any():
        return Difference(node)
    if grid is not None and (differs & before.isnan()).any():
        return Difference(node, fault="NaN reaches it. The model hands that on, but the file has no code for it.")
    slack = measure()
    gap = (found.double() - expected.double()).abs()
    wrong = differs & ~(gap <= slack if grid is None else _near_boundary(found, before, slack, grid))
    if wrong.any():
        worst = int(torch.where(wrong, gap.nan_to_num(torch.inf), -1).argmax())
        file_value, model_value, real = (x.flatten()[worst].item() for x in (found, expected, before))
        fault = (
            f"on equal inputs, {int(wrong.sum())} of {wrong.numel()} values differ by more than float noise explains. "
            f"At worst, the file gives {file_value:.8g} and the model {model_value:.8g}"
        )
        if grid is not None:
            step = grid.scale.expand(before.shape).flatten()[worst].item()
            fault += f", from {real / step:.8g} steps of {step:.8g}"
        return Difference(node, fault=fault + ".")
    if grid is not None and not slack.any() and (mode := _other_tie_rule(found, before, differs, grid)):
        return Difference(node, fault=f"on equal inputs, the file rounds {mode}, and the model {grid.rounding}.")
    moved = int((gap > grid.scale / 2).sum()) if grid is not None and grid.bits <= 8 else 0
    return Difference(node, int(differs.sum()), float(gap[differs].max()), moved, gap.numel())


def _other_tie_rule(found: Tensor, before: Tensor, differs: Tensor, grid: Grid) -> str | None:
    """Noise can move any one tie. It does not move exactly those that another rounding mode would."""
    if len(found[differs].unique()) < 3:
        return None
    return next(
        (mode for mode in ROUNDING if torch.equal(found, snap(before, attrs.evolve(grid, rounding=mode)))), None
    )


def _near_boundary(found: Tensor, before: Tensor, slack: Tensor, grid: Grid) -> Tensor:
    """Where `found` is what `before`, moved by no more than `slack`, rounds to."""
    wobble = 0.0 if grid.power_of_two else 4 * noise.EPSILON  # scaling by anything else rounds too
    slack = slack + wobble * before.abs().nan_to_num(0.0, 0.0, 0.0)
    low, high = (snap((before + side * slack).to(before.dtype), grid) for side in (-1, 1))
    margin = wobble * found.abs()
    allowed = ((found - low).abs() <= margin) | ((found - high).abs() <= margin)
    if grid.kind == "int":  # on a very fine grid, the noise spans several steps
        allowed |= (high - low > 1.5 * grid.scale) & (low < found) & (found < high)
    return allowed
