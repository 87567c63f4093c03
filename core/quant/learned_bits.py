"""A bit width that is trained: its spec, its gradient, and the base of the quantizers that can have one."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from core._options import is_whole, require, strict_options
from core.errors import ConfigError, warn
from core.quant.state import SavedQuantizer
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact

_USUAL_MAX = 8


def _usual_max(self: "LearnedBits") -> int:
    return max(self.initial, _USUAL_MAX) if is_whole(self.initial) else _USUAL_MAX


@strict_options
@attrs.frozen
class LearnedBits:
    """Takes the place of `bits` in `Int` or `Trunc`. The width is a whole number at every step, so it exports as it is.

    The task's loss pulls it up, and a `core.BitWidthLoss` pulls it down. It is `initial * 4 ** bit_growth`, rounded.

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


class SizedQuantizer(SavedQuantizer):
    """Its width is given, or else learned through the parameter `bit_growth`."""

    learned_bits: LearnedBits | None = None
    bit_growth: nn.Parameter
    frozen_bits: Tensor
    _free_options: ClassVar[tuple[str, ...]] = ("min_bits", "max_bits")

    def learn_bits(self, bits: LearnedBits) -> None:
        self.learned_bits, self.bit_growth = bits, nn.Parameter(torch.zeros(1, dtype=torch.float32))
        self.register_buffer("frozen_bits", torch.zeros(2, dtype=torch.float32))

    @property
    def is_frozen(self) -> bool:
        return bool(self.frozen_bits[0] > 0)

    @torch.no_grad()
    def freeze(self, frozen: bool) -> None:
        """Holds the learned width whatever the optimizer does, or lets it train on from where it was held."""
        assert self.learned_bits is not None
        width = self._bits_now()
        if self.is_frozen and not frozen:
            self.bit_growth.fill_(growth_for(self.learned_bits, width))
        self.frozen_bits.copy_(self.frozen_bits.new_tensor([1, width]) * frozen)

    def width(self) -> Tensor:
        """The learned width, with its gradient."""
        assert self.learned_bits is not None
        return width_at(self.learned_bits, self.bit_growth, self.frozen_bits)

    def _bits_now(self) -> int:
        """The learned width. It is read from the device, since a grid holds a number."""
        with torch.no_grad():
            bits: Any = self.width().tolist()
        if bits != bits:
            remedy = "Training has diverged: go back to an earlier checkpoint."
            raise ConfigError("its learned bit width is NaN.", remedy, self)
        return int(bits)

    def _describe_bits(self, given: int) -> dict[str, Any]:
        if (bits := self.learned_bits) is None:
            return {"bits": given}
        limits = {"min_bits": int(bits.min_bits), "max_bits": int(bits.max_bits)}
        return {"bits": int(bits.initial), "learned_bits": True} | limits

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.learned_bits is not None and (saved := self._saved_description(state_dict, prefix)):
            self._warn_of_other_limits(saved, prefix.rstrip("."))

    def _warn_of_other_limits(self, saved: Mapping[str, Any], name: str) -> None:
        limits = LearnedBits(saved["bits"], min_bits=saved["min_bits"], max_bits=saved["max_bits"])
        if limits != self.learned_bits:
            before = int(width_at(limits, self.bit_growth.detach(), self.frozen_bits))
            if before != self._bits_now():
                cause = f"it was saved at {before} bits, and the model's limits make that {self._bits_now()}."
                warn(cause, "Train the model further.", name)

    def extra_repr(self) -> str:
        is_known = self.learned_bits is not None and not self.bit_growth.is_meta
        return super().extra_repr() + (f", now {self.width().item():g} bits" if is_known else "")

    @torch.no_grad()
    def reset(self) -> None:
        if self.learned_bits is not None:
            self.bit_growth.zero_()
            self.frozen_bits.zero_()

    def _quantized(self, x: Any, input_grid: Grid | None, min_scale: Tensor | None, relu: bool) -> QuantTensor:
        result = super()._quantized(x, input_grid, min_scale, relu)
        if self.learned_bits is None or not (torch.is_grad_enabled() and self.bit_growth.requires_grad):
            return result
        y, width = exact(result), self.width()
        slope = slope_by_width(exact(x).relu() if relu else exact(x), y, result.grid, keeps_step=not self.widens)
        return QuantTensor(y + slope * (width - width.detach()), result.grid, result._dtype)


def learning_bits(model: nn.Module) -> dict[str, SizedQuantizer]:
    """By path, the quantizers whose width is learned."""
    return {path: x for path, x in model.named_modules() if isinstance(x, SizedQuantizer) and x.learned_bits}
