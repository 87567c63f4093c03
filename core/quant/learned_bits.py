"""A bit width that is trained."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from core._options import is_whole, require, strict_options
from core.tensor import Grid

_USUAL_MAX = 8


def _usual_max(self: "LearnedBits") -> int:
    return max(self.initial, _USUAL_MAX) if is_whole(self.initial) else _USUAL_MAX


@strict_options
@attrs.frozen
class LearnedBits:
    """Takes the place of `bits` in `Int` or `Trunc`. The width is a whole number at every step, so it exports as it is.

    The task's loss pulls it up, and a `core.BitWidthLoss` pulls it down.

    Attributes:
        initial: The width to start from.
        min_bits: The least width, 2 or more.
        max_bits: The greatest. The default is 8, or `initial` if that is more.
    """

    initial: int
    min_bits: int = attrs.field(default=2, kw_only=True)
    max_bits: int = attrs.field(default=attrs.Factory(_usual_max, takes_self=True), kw_only=True)

    def __attrs_post_init__(self) -> None:
        for option, bits in attrs.asdict(self).items():
            require(is_whole(bits) and 2 <= bits <= 32, self, option, bits, "a whole number from 2 to 32")
        holds = self.min_bits <= self.initial <= self.max_bits
        require(holds, self, "initial", self.initial, f"a width from {self.min_bits} to {self.max_bits}")


def width_at(bits: LearnedBits, growth: Tensor, frozen: Tensor) -> Tensor:
    """`initial * 4 ** growth` as a whole number within the limits. It suits the weights' learning rate.

    `frozen` is (0, 0), or (1, the width that holds instead): an average of state_dicts keeps their ratio. `growth`
    then gets a gradient of zero, since DistributedDataParallel waits for one.
    """
    unrounded = int(bits.initial) * torch.exp2(2 * growth.reshape(()).clamp(-2, 2))
    unrounded = torch.where(frozen[0] > 0, frozen[1] / frozen[0], unrounded)
    result: Tensor = _Limited.apply(unrounded, int(bits.min_bits), int(bits.max_bits))
    return result


def growth_for(bits: LearnedBits, width: int) -> float:
    return math.log(width / bits.initial, 4)


class _Limited(torch.autograd.Function):
    """Rounds and clamps. Beyond a limit, only a gradient that leads back passes: it neither runs away nor sticks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: int, high: int) -> Tensor:
        inside = x.clamp(low, high)
        ctx.save_for_backward(x - inside)
        return inside.round()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.where(grad * ctx.saved_tensors[0] < 0, 0.0, grad), None, None


@torch.no_grad()
def slope_by_width(x: Tensor, y: Tensor, grid: Grid, keeps_step: bool) -> Tensor:
    """How `y`, which is `x` on `grid`, moves with one more bit.

    That halves the step, and with it the rounding error. If the step is kept, it doubles the range instead.
    """
    codes = x / grid.scale + (0 if grid.zero_point is None else grid.zero_point)
    is_clipped = (codes < grid.min_code - 0.5) | (codes > grid.max_code + (0.5 if grid.shift is None else 1))
    slope = torch.where(is_clipped, y, 0.0) if keeps_step else torch.where(is_clipped, 0.0, x - y)
    return slope.mul_(math.log(2)).nan_to_num_(0.0, 0.0, 0.0)
