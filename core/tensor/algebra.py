"""The grid of a result, from the grids of its operands. None stands for no grid."""

import functools
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from core.tensor.grid import Grid

# Beyond this, codes no longer fit the int64 in which they are handed out.
_MAX_BITS = 62
# Every float32 from here on is a whole number, so a larger ratio of two scales says nothing.
_MAX_RATIO = 2**23

Span = tuple[int, int]


def span(grid: Grid) -> Span:
    """Bounds on `code - zero_point`. They hold for any zero point, so that none is read from the device."""
    if grid.zero_point is None:
        return grid.min_code, grid.max_code
    return grid.min_code - grid.max_code, grid.max_code - grid.min_code


def covering(scale: Tensor, low: int, high: int, *sources: Grid, guessed: bool = False) -> Grid | None:
    """The narrowest grid of this scale that holds the codes from `low` to `high`, which come from `sources`."""
    if not all(source.is_integer and source.block is None and source.dynamic is None for source in sources):
        return None
    signed = low < 0
    bits = max(max(high, -low - 1).bit_length() + 1, 2) if signed else max(high.bit_length(), 1)
    guessed = guessed or any(source.guessed for source in sources)
    return Grid(scale=scale, bits=bits, signed=signed, guessed=guessed) if bits <= _MAX_BITS else None


def product_span(a: Grid, b: Grid) -> Span:
    corners = [i * j for i in span(a) for j in span(b)]
    return min(corners), max(corners)


def multiply(a: Grid, b: Grid) -> Grid | None:
    return covering(a.scale * b.scale, *product_span(a, b), a, b)


def times(grid: Grid, factor: float) -> Grid | None:
    if factor > 0:
        return attrs.evolve(grid, scale=grid.scale * factor)
    low, high = span(grid)
    return covering(grid.scale * -factor, -high, -low, grid) if factor < 0 else None


def add(a: Grid, b: Grid, subtract: bool = False) -> Grid | None:
    aligned = _align([a, b])
    if aligned is None:
        return None
    scale, ((a_low, a_high), (b_low, b_high)) = aligned
    if subtract:
        b_low, b_high = -b_high, -b_low
    return covering(scale, a_low + b_low, a_high + b_high, a, b, guessed=_is_guessed([a, b]))


def union(grids: Sequence[Grid]) -> Grid | None:
    """One grid that holds the values of all."""
    if all(same(grids[0], other) for other in grids[1:]):
        return grids[0]
    aligned = _align(grids)
    if aligned is None:
        return None
    scale, spans = aligned
    lows, highs = zip(*spans, strict=True)
    return covering(scale, min(lows), max(highs), *grids, guessed=_is_guessed(grids))


def mean_of(grid: Grid, count: int, divisor: int) -> Grid | None:
    """The grid of a sum of up to `count` values, divided by `divisor`."""
    low, high = span(grid)
    return covering(grid.scale / divisor, low * count, high * count, grid)


def _has_zero(grid: Grid) -> bool:
    return grid.is_uniform or grid.minifloat is not None


def rectified(grid: Grid) -> Grid | None:
    return grid if _has_zero(grid) else covering(grid.scale, 0, grid.max_code, grid)


def with_zero(grid: Grid) -> Grid | None:
    """The grid after some values are set to zero."""
    if _has_zero(grid):
        return grid
    return Grid(scale=grid.scale, bits=2, narrow=True) if grid.kind == "binary" else None


def rearranged(grid: Grid, shape: torch.Size, move: Callable[[Tensor], Sequence[Tensor]]) -> list[Grid]:
    """The grids after `move` rearranges a tensor of `shape`: each scale goes where its values go."""
    index = torch.arange(grid.scale.numel(), device=grid.scale.device).view(grid.scale.shape)
    grids = []
    for moved in move(index.expand(shape).contiguous()):
        for dim in range(0 if is_dynamo_compiling() else moved.dim()):  # compiled code cannot look
            if moved.shape[dim] > 1 and bool((moved == moved.narrow(dim, 0, 1)).all()):
                moved = moved.narrow(dim, 0, 1)
        zero_point = None if grid.zero_point is None else grid.zero_point.flatten()[moved]
        block = None if grid.block is None else (1,) * moved.dim()
        grids.append(attrs.evolve(grid, scale=grid.scale.flatten()[moved], zero_point=zero_point, block=block))
    return grids


def constant_over(grid: Grid, trailing: int) -> bool:
    """Whether the scale is the same all along the last `trailing` dimensions."""
    return all(size == 1 for size in grid.scale.shape[-trailing:])


def same(a: Grid, b: Grid) -> bool:
    """Whether two grids give the same values the same codes."""
    same_codes = (a.kind, a.minifloat, a.min_code, a.max_code) == (b.kind, b.minifloat, b.min_code, b.max_code)
    return a is b or (same_codes and _equal(a.scale, b.scale) and _equal(a.zero_point, b.zero_point))


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and not is_dynamo_compiling() and torch.equal(a, b))


def _is_guessed(grids: Sequence[Grid]) -> bool:
    """Compiled code cannot look at scales. It takes them for whole multiples, as far apart as they can be."""
    return is_dynamo_compiling() and any(grid.scale is not grids[0].scale for grid in grids)


def _align(grids: Sequence[Grid]) -> tuple[Tensor, list[Span]] | None:
    """The finest scale and each grid's span in its steps, if all scales are whole multiples of it."""
    if all(grid.scale is grids[0].scale for grid in grids):
        return grids[0].scale, [span(grid) for grid in grids]
    finest = functools.reduce(torch.minimum, [grid.scale for grid in grids])
    if _is_guessed(grids):
        factors = [1 if grid.guessed else _MAX_RATIO for grid in grids]
        return finest, [(low * n, high * n) for (low, high), n in zip(map(span, grids), factors, strict=True)]
    spans = []
    for grid in grids:
        ratio = torch.round(grid.scale.detach() / finest.detach())
        if not ratio.numel() or not bool(((ratio * finest == grid.scale) & (ratio < _MAX_RATIO)).all()):
            return None
        factor, (low, high) = int(ratio.max()), span(grid)
        spans.append((low * factor, high * factor))
    return finest, spans
