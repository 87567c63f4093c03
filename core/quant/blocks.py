"""Which values share a scale, where that is a group or a token."""

import math

import attrs
import torch
from torch import Tensor

_IMAGE_RANK = 4


@attrs.frozen(kw_only=True)
class Blocks:
    """A partition of a tensor.

    Attributes:
        size: That of a group along `axis`. None is a token: all of `axis` and of the dimensions after it.
        axis: None is the channels of an image, and the last dimension of anything else.
        shared: Whether a group has one scale for all indices of the other dimensions, rather than one for each.
    """

    size: int | None
    axis: int | None
    shared: bool = False

    def _axis(self, rank: int) -> int:
        return ((1 if rank >= _IMAGE_RANK else -1) if self.axis is None else self.axis) % rank

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """With one entry for each block."""
        axis = self._axis(len(shape))
        if self.size is None:
            return (*shape[:axis], *[1] * (len(shape) - axis))
        others = (1,) * len(shape) if self.shared else shape
        return (*others[:axis], (shape[axis] + self.size - 1) // self.size, *others[axis + 1 :])

    def rows(self, x: Tensor) -> Tensor:
        """One for each scale, in their order. A short group is filled up by repeating its values."""
        axis = self._axis(x.dim())
        if self.size is None:
            return x.reshape(math.prod(x.shape[:axis]), -1)
        if tail := x.shape[axis] % self.size:
            last = x.narrow(axis, x.shape[axis] - tail, tail)
            x = torch.cat([x, last.index_select(axis, torch.arange(self.size - tail, device=x.device) % tail)], axis)
        return self._split(x, axis)

    def counts(self, x: Tensor) -> Tensor | None:
        """In the shape of `rows`, 0 for what fills up a short group and else 1. None if no group is short."""
        axis = self._axis(x.dim())
        if self.size is None or not (missing := -x.shape[axis] % self.size):
            return None
        filling = x.new_zeros(*x.shape[:axis], missing, *x.shape[axis + 1 :])
        return self._split(torch.cat([torch.ones_like(x), filling], axis), axis)

    def _split(self, x: Tensor, axis: int) -> Tensor:
        groups = torch.unflatten(x, axis, (-1, self.size or 1))
        return groups.movedim(axis, 0).flatten(1) if self.shared else groups.movedim(axis + 1, -1).flatten(0, -2)

    def spread(self, each: Tensor, shape: tuple[int, ...]) -> Tensor:
        """From one entry for each block, a tensor that broadcasts against one of this shape."""
        if self.size is None:
            return each
        axis = self._axis(len(shape))
        if torch.compiler.is_compiling() and shape[axis] % self.size:
            # Inductor splits a loop that has `i // size` as if every group were whole. A table hides that division.
            return each.index_select(
                axis, torch.tensor([i // self.size for i in range(shape[axis])], device=each.device)
            )
        repeated = each.unsqueeze(axis + 1).expand(*each.shape[: axis + 1], self.size, *each.shape[axis + 1 :])
        return repeated.flatten(axis, axis + 1).narrow(axis, 0, shape[axis])

    def block(self, rank: int) -> tuple[int, ...] | None:
        """As `Grid.block`."""
        axis = self._axis(rank)
        return None if self.size is None else (*[1] * axis, self.size, *[1] * (rank - axis - 1))
