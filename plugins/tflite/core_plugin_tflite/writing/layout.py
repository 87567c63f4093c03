"""Where the model's values lie in a tensor of the file.

A reshape or a permutation only moves an index. An operator is written when a reader needs another order than the file
has, which the usual networks never do.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch

from core_plugin_tflite.writing.graph import Tensor

Order = Sequence[int]  # the model's dimensions, as the file has them


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One of the model's tensors.

    Attributes:
        tensor: The file's.
        index: In the model's shape, each value's place in `tensor`.
        is_image: Whether its channels belong last.
        is_private: Whether one site alone reads `tensor`, which may then change the operator that made it.
    """

    tensor: Tensor
    index: torch.Tensor
    is_image: bool = False
    is_private: bool = True

    @classmethod
    def of(cls, tensor: Tensor, shape: Sequence[int], order: Order, is_image: bool = False) -> "Value":
        places = torch.arange(math.prod(shape), device="cpu").view([shape[dim] for dim in order])
        return cls(tensor, places.permute([[*order].index(dim) for dim in range(len(order))]), is_image)

    @property
    def shape(self) -> torch.Size:
        return self.index.shape

    @property
    def usual_order(self) -> Order:
        return channels_last(len(self.shape)) if self.is_image else range(len(self.shape))

    @property
    def order(self) -> Order:
        """The one that the file has, if it has any, and else the usual one."""
        corner = self.index[(slice(2),) * len(self.shape)]
        steps = [int(corner.diff(dim=dim).sum()) // max(corner.numel() // 2, 1) for dim in range(corner.dim())]
        by_step = sorted(range(len(steps)), key=lambda dim: -steps[dim] if steps[dim] else -math.inf)
        return next(filter(self.lies_in, (self.usual_order, by_step)), self.usual_order)

    def lies_in(self, order: Order) -> bool:
        return is_in_order(self.index.permute([*order]))

    def shape_in(self, order: Order) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in order)

    def on(self, tensor: Tensor) -> "Value":
        """In the same places of a new tensor."""
        return Value(tensor, self.index, self.is_image)

    def without_repeats(self, rank: int) -> "Value":
        """Undoes an `expand`, and adds the dimensions that broadcasting would."""
        index = self.index[(None,) * (rank - self.index.dim())]
        for dim in range(rank):
            first = index.narrow(dim, 0, 1)
            index = first if index.numel() > self.tensor.size and bool((index == first).all()) else index
        return dataclasses.replace(self, index=index)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else range(rank)


def is_in_order(index: torch.Tensor) -> bool:
    return torch.equal(index.flatten(), torch.arange(index.numel(), device="cpu"))


def as_transposition(index: torch.Tensor) -> tuple[list[int], list[int]] | None:
    """A shape and a permutation of it that take these places in order, if there are any."""
    rest, runs = index.flatten(), list[tuple[int, int]]()
    while len(rest) > 1:
        step = int(rest[1] - rest[0])
        length = 1 + int((rest.diff() == step).cumprod(0).sum())
        runs.insert(0, (step, length))
        rest = rest[::length]
    stored = sorted(runs, reverse=True)
    shape, permutation = [length for _, length in stored], [stored.index(run) for run in runs]
    if math.prod(shape) != index.numel() or len(set(runs)) != len(runs):
        return None
    found = torch.arange(index.numel(), device="cpu").view(shape).permute(permutation)
    return (shape, permutation) if torch.equal(found.flatten(), index.flatten()) else None


def as_slices(index: torch.Tensor, shape: Sequence[int]) -> tuple[list[range], torch.Tensor] | None:
    """The box in a tensor of this shape that holds just these places, and their places in that box."""
    ranges, inside = [], torch.zeros_like(index)
    for places in torch.unravel_index(index, tuple(shape)):
        taken, ranks = places.unique(return_inverse=True)
        ranges.append(range(int(taken[0]), int(taken[-1]) + 1, int(taken[1] - taken[0]) if len(taken) > 1 else 1))
        if [*ranges[-1]] != taken.tolist():
            return None
        inside = inside * len(taken) + ranks
    return (ranges, inside) if math.prod(map(len, ranges)) == len(index.unique()) else None
