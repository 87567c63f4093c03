"""Compares a file's values with the model's, site by site, on equal inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from core.backend import noise
from core.backend.preparation import Prepared
from core.backend.site import Site, unrounded
from core.graph.execution import Values, evaluate, input_nodes
from core.tensor import Grid, QuantTensor
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact, grid_of


@attrs.frozen
class Difference:
    """How one node's value in the file differs from the model's."""

    name: str
    count: int
    largest: float
    fault: str | None  # None where float noise explains it all


def compare(prepared: Prepared, inputs: Sequence[Tensor], observed: Mapping[fx.Node, Tensor]) -> list[Difference]:
    """Runs the model's graph, and at each `observed` node goes on from the file's value. Stops at the first fault."""
    generator = torch.Generator().manual_seed(3)
    clean: Values = dict(zip(input_nodes(prepared.trace.graph), inputs, strict=True))
    noisy = [dict(clean) for _ in range(noise.DRAWS)]
    differences = []
    for node in prepared.trace.graph.nodes:
        site = prepared.sites.get(node)
        if site is not None:
            before = unrounded(node, clean)
            rounds = noise.may_round(site, before)
            others = [
                _disturbed(node, site, values, generator) if rounds else unrounded(node, values) for values in noisy
            ]
            results = [_quantized(site, value) for value in (before, *others)]
        elif node.op != "output":
            before = clean[node] if node in clean else evaluate(node, clean)
            others, results = [before] * len(noisy), [before] * (1 + len(noisy))
        if node in observed:
            found, grid = observed[node], grid_of(results[0])
            quantizer = site.output_grid if site is not None and site.quantizes else None
            count, largest, fault = _judge(found, exact(before), [exact(other) for other in others], quantizer)
            part = f"its `{site.part}`: " if site is not None and site.part else ""
            differences.append(Difference(node.meta["name"], count, largest, fault and part + fault))
            if fault:
                break
            results = [found if grid is None else QuantTensor(found, grid)] * len(results)
        for values, result in zip((clean, *noisy), results, strict=True):
            values[node] = result
    return differences


def differing(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _disturbed(node: fx.Node, site: Site, values: Values, generator: torch.Generator) -> Any:
    operands = {source: noise.disturb(values[source], generator) for source in node.all_input_nodes}
    return noise.disturb(unrounded(node, operands), generator, site)


def _quantized(site: Site, value: Any) -> Any:
    if not site.quantizes or site.output_grid is None:
        return value
    return QuantTensor(snap(exact(value), site.output_grid), site.output_grid)


def _judge(found: Tensor, before: Tensor, noisy: list[Tensor], grid: Grid | None) -> tuple[int, float, str | None]:
    """`before` is the model's value before it is rounded to `grid`, and `noisy` is the same with float noise."""
    expected = before if grid is None else snap(before, grid)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        shapes = [f"{tuple(x.shape)} of {x.dtype}" for x in (found, expected)]
        return found.numel(), float("inf"), f"the file gives {shapes[0]}, where the model gives {shapes[1]}."
    differs = differing(found, expected)
    if not differs.any():
        return 0, 0.0, None
    slack = noise.tolerance(before, noisy)
    gap = (found.double() - expected.double()).abs()
    wrong = differs & ~(gap <= slack if grid is None else _near_boundary(found, before, slack, grid))
    largest = float(gap[differs].nan_to_num(0.0).max())
    if not wrong.any():
        return int(differs.sum()), largest, None
    worst = int(torch.where(wrong, gap.nan_to_num(torch.inf), -1).argmax())
    file_value, model_value, real = (x.flatten()[worst].item() for x in (found, expected, before))
    fault = (
        f"on equal inputs, {int(wrong.sum())} of {wrong.numel()} values differ by more than float noise explains. "
        f"At worst, the file gives {file_value:.8g} and the model {model_value:.8g}"
    )
    if grid is not None:
        step = grid.scale.expand(before.shape).flatten()[worst].item()
        fault += f", from {real / step:.8g} steps of {step:.8g}"
    return int(differs.sum()), largest, fault + "."


def _near_boundary(found: Tensor, before: Tensor, slack: Tensor, grid: Grid) -> Tensor:
    """Where `found` is what `before`, moved by no more than `slack`, rounds to."""
    wobble = 0.0 if grid.power_of_two else 4 * noise.EPSILON  # scaling by anything else rounds too
    slack = slack + wobble * before.abs().nan_to_num(0.0, 0.0, 0.0)
    low, high = (snap((before + side * slack).to(before.dtype), grid) for side in (-1, 1))
    margin = wobble * found.abs()
    allowed = ((found - low).abs() <= margin) | ((found - high).abs() <= margin)
    if grid.kind == "int":  # on a very fine grid, the noise spans several steps
        allowed |= (high - low > 1.5 * grid.scale) & (low < found) & (found < high)
    return allowed | before.isnan()  # NaN has no code, so no code is wrong for it
