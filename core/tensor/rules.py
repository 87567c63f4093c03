"""Which torch functions keep values on a grid, and on which.

A rule takes the function, its arguments with each QuantTensor replaced by an `Operand`, and its keywords. It returns
the result's grid, a list of grids for a tuple of results, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.tensor import algebra
from core.tensor.grid import Grid


@attrs.define(eq=False)
class Operand:
    grid: Grid
    shape: torch.Size


Function = Callable[..., Any]
Rule = Callable[[Function, tuple[Any, ...], dict[str, Any]], Grid | list[Grid | None] | None]
RULES: dict[Function, Rule] = {}


def torch_functions(names: str) -> tuple[Function, ...]:
    """The functions of `torch` and `torch.nn.functional`, and the Tensor methods, with these space-separated names."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor, F)]
    return tuple(dict.fromkeys(function for function in found if callable(function)))


def _rule(names: str, *extra: Function) -> Callable[[Rule], Rule]:
    """Registers a rule for the functions and methods of these names."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((*torch_functions(names), *extra), rule))
        return rule

    return register


def _grid(value: object) -> Grid | None:
    return value.grid if isinstance(value, Operand) else None


@_rule("clone contiguous detach cpu cuda to float double")
def _copy(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    return _grid(args[0])


@_rule(
    """view reshape flatten unflatten ravel squeeze unsqueeze permute transpose t swapaxes swapdims movedim moveaxis
    expand broadcast_to repeat tile repeat_interleave view_as reshape_as expand_as __getitem__ narrow select
    index_select gather chunk split tensor_split unbind flip roll pixel_shuffle pixel_unshuffle channel_shuffle""",
    Tensor.T.__get__,  # type: ignore[attr-defined]
    Tensor.mT.__get__,  # type: ignore[attr-defined]
)
def _move(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | list[Grid | None] | None:
    grid = _grid(args[0])
    if grid is None or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return None
    if grid.scale.dim() == 0:
        return grid

    def move(index: Tensor) -> tuple[Tensor, ...]:
        others = [torch.empty(arg.shape, device="meta") if isinstance(arg, Operand) else arg for arg in args[1:]]
        moved = function(index, *others, **kwargs)
        return (moved,) if isinstance(moved, Tensor) else tuple(moved)

    return [*algebra.rearranged(grid, args[0].shape, move)]


@_rule("relu")
def _relu(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    return algebra.rectified(args[0].grid)


def _named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name. torch 2.9 cannot compile a `zip` of unequal lengths."""
    return {name: args[place] for place, name in enumerate(names[: len(args)])} | kwargs


@_rule("dropout dropout1d dropout2d dropout3d")
def _dropout(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    """In training, a code stays or becomes that of zero, and the scale grows as the kept values do."""
    options = _named(("input", "p", "training"), args, kwargs)
    grid, share = _grid(args[0]), options.get("p", 0.5)
    if grid is None or not options.get("training", options.get("train", True)) or not share:
        return grid
    grid = algebra.with_zero(grid)
    return algebra.times(grid, 1 / (1 - share)) if grid is not None and share < 1 else grid


def _max_pool(dims: int) -> Rule:
    def rule(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
        return args[0].grid if algebra.constant_over(args[0].grid, dims) else None

    return rule


for _dims in (1, 2, 3):
    _names = [f"{adaptive}max_pool{_dims}d{tail}" for adaptive in ("", "adaptive_") for tail in ("", "_with_indices")]
    _rule(" ".join(_names))(_max_pool(_dims))


@_rule("pad")
def _pad(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    options = _named(("input", "pad", "mode", "value"), args, kwargs)
    grid: Grid = args[0].grid
    fills = options.get("mode", "constant") == "constant"
    if fills and (options.get("value") or not grid.is_uniform):
        return None
    return grid if algebra.constant_over(grid, len(options["pad"]) // 2) else None


@_rule("interpolate")
def _interpolate(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    repeats = (args[3] if len(args) > 3 else kwargs.get("mode", "nearest")).startswith("nearest")
    return args[0].grid if repeats and algebra.constant_over(args[0].grid, len(args[0].shape) - 2) else None


def _pair(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args[0], args[1] if len(args) > 1 else kwargs.get("other")


def _sum(subtract: bool) -> Rule:
    def rule(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
        left, right = _pair(args, kwargs)
        if len(args) > 2 or kwargs.get("alpha", 1) != 1 or not isinstance(left, Operand):
            return None
        if isinstance(right, Operand):
            return algebra.add(left.grid, right.grid, subtract)
        return left.grid if type(right) is int and right == 0 else None  # the start of Python's `sum`

    return rule


_rule("add __add__ __radd__")(_sum(subtract=False))
_rule("sub subtract __sub__")(_sum(subtract=True))


@_rule("mul multiply __mul__ __rmul__")
def _multiply(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    left, right = _pair(args, kwargs)
    if not isinstance(left, Operand):
        left, right = right, left
    if isinstance(right, Operand):
        return algebra.multiply(left.grid, right.grid)
    return algebra.times(left.grid, right) if isinstance(right, (int, float)) and math.isfinite(right) else None


@_rule("neg negative __neg__")
def _negate(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    return algebra.times(args[0].grid, -1)


@_rule("cat concat concatenate stack")
def _join(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Grid | None:
    parts = args[0]
    if not all(isinstance(part, Operand) for part in parts):
        return None
    grids = [part.grid for part in parts]
    if all(grid.scale.dim() == 0 for grid in grids):
        return algebra.union(grids)
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % len(parts[0].shape)
    return None if function is torch.stack else _join_channels(parts, dim)


def _join_channels(parts: list[Operand], dim: int) -> Grid | None:
    """Joins per-channel tensors. Along the channels each keeps its scales; across them the scales must agree."""
    rank = len(parts[0].shape)
    scales = [part.grid.scale.reshape((1,) * (rank - part.grid.scale.dim()) + part.grid.scale.shape) for part in parts]
    if all(scale.shape[dim] == 1 for scale in scales):
        return algebra.union([part.grid for part in parts])
    shape = list(torch.broadcast_shapes(*[scale.narrow(dim, 0, 1).shape for scale in scales]))
    spread = [s.expand(*shape[:dim], p.shape[dim], *shape[dim + 1 :]) for s, p in zip(scales, parts, strict=True)]
    lows, highs = zip(*[algebra.span(part.grid) for part in parts], strict=True)
    return algebra.covering(torch.cat(spread, dim), min(lows), max(highs), *[part.grid for part in parts])
