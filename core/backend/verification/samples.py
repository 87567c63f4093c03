"""The inputs on which an export is verified."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx

from core.graph.inputs import Inputs
from core.graph.recording.execution import input_nodes
from core.graph.recording.replay import uniform_like, value_range
from core.graph.sites.preparation import Prepared
from core.tensor import Grid

_VALUES_PER_BATCH = 1 << 17
_SAMPLES = range(2, 33)  # in each kind of batch
_MAX_DRAWS = 4
LOOPED_SAMPLES = 8  # of each kind, where the executor takes one at a time


def example_batch(prepared: Prepared) -> Inputs:
    example = prepared.example.inputs
    return example.take(min(example.batch_size, LOOPED_SAMPLES)) if prepared.looped else example


def describe_samples(prepared: Prepared) -> str:
    is_cut = example_batch(prepared).batch_size < prepared.example.inputs.batch_size
    return f"{'the start of ' if is_cut else ''}{prepared.example.origin}, and seeded random inputs that span its range"


def drawn_batches(prepared: Prepared, batched: Sequence[bool]) -> Iterator[Inputs]:
    """Seeded batches of three kinds, of 2 to 32 samples each: as many as hold about 131,000 values.

    They are uniform over the example's range, uniform over that of the input's quantizer and a little beyond, and on
    that quantizer's rounding ties.
    """
    example = prepared.example.inputs
    per_sample = max(sum(x.numel() for x in example.tensors) // example.batch_size, 1)
    wanted = min(max(_VALUES_PER_BATCH // per_sample, _SAMPLES[0]), _SAMPLES[-1])
    wanted = min(wanted, LOOPED_SAMPLES) if prepared.looped else wanted
    like = example.take(wanted) if any(batched) or prepared.looped else example
    grids = [_first_grid(prepared, node) for node in input_nodes(prepared.trace.graph)]
    ranges = [value_range(x) for x in example.tensors]
    generator = torch.Generator().manual_seed(2)
    for _ in range(min(max(wanted // like.batch_size, 1), _MAX_DRAWS)):
        for kind in ("range", "grid", "ties"):
            parts = zip(like.tensors, ranges, grids, strict=True)
            yield like.replace([_draw(kind, x, bounds, grid, generator) for x, bounds, grid in parts])


def _draw(kind: str, like: Tensor, bounds: Sequence[float], grid: Grid | None, generator: torch.Generator) -> Tensor:
    if kind == "range" or grid is None:
        return uniform_like(like, bounds[0], bounds[1], generator)
    scale = grid.scale.detach().amax()
    low, high = grid.step_range
    margin = 1 + (high - low) / 32
    steps = uniform_like(like, low - margin, high + margin, generator)
    return (steps if kind == "grid" else torch.round(steps * 2) / 2) * scale


def _first_grid(prepared: Prepared, node: fx.Node) -> Grid | None:
    """The grid of a quantizer that an input reaches with its values unchanged."""
    for user in node.users:
        site = prepared.sites.get(user)
        if site is not None and site.selects:
            grid = site.output_grid if site.quantizes else _first_grid(prepared, user)
            if grid is not None:
                return grid
    return None
