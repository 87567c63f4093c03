"""The operands of a quantizing node, and the spec that states them."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from core.quant import Binary, Fixed, Int
from core_plugin_qonnx.importer.modules import GivenGrid

# The modes that the core has. It lacks UP and HALF_DOWN.
ROUNDINGS = {"ROUND": "half_even", "FLOOR": "floor", "CEIL": "ceil", "DOWN": "to_zero", "HALF_UP": "half_away"}


@attrs.frozen(eq=False)
class Format:
    """`scale` and `zero_point` broadcast against the tensor. One signed bit means -1 and +1."""

    scale: Tensor
    zero_point: Tensor
    bits: int
    signed: bool
    narrow: bool
    mode: str

    @property
    def is_binary(self) -> bool:
        return self.bits == 1 and self.signed

    @property
    def is_grid(self) -> bool:
        """Whether a Grid has these values: its scales are positive, and zero has a code."""
        zero = self.zero_point
        if self.is_binary:
            return bool((self.scale > 0).all() and not zero.any())
        half = 2 ** (self.bits - 1)
        low, high = (self.narrow - half, half - 1) if self.signed else (0, 2 * half - 1 - self.narrow)
        return bool((self.scale > 0).all() and (zero == zero.round().clamp(float(low), float(high))).all())

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Format":
        return attrs.evolve(self, scale=move(self.scale), zero_point=move(self.zero_point))

    def spec(self, shape: tuple[int, ...], *, is_activation: bool) -> Int | Binary | GivenGrid:
        """The quantizer for a tensor of `shape`. The channels of a weight or a bias must be its first dimension."""
        scale, zero = (compact(x.expand(shape)) for x in (self.scale, self.zero_point))
        axis, rounding = int(is_activation), ROUNDINGS.get(self.mode, "half_even")
        codes: dict[str, Any] = {"signed": self.signed, "narrow": self.narrow, "rounding": rounding}
        per_channel = scale.dim() > axis and scale.numel() == scale.shape[axis]
        if zero.dim() or (scale.dim() and not per_channel):
            scale, zero = torch.broadcast_tensors(scale, zero)
            codes = {"kind": "binary"} if self.is_binary else codes
            return GivenGrid(scale, zero if zero.any() else None, clip_gradient=is_activation, bits=self.bits, **codes)
        rule = Fixed(scale.flatten() if per_channel else float(scale), zero_point=int(zero) or None)
        options: dict[str, Any] = {"scale": rule, "per_channel": per_channel, "power_of_two": is_power_of_two(scale)}
        return Binary(**options) if self.is_binary else Int(self.bits, symmetric=not zero, **codes, **options)


def compact(x: Tensor) -> Tensor:
    """`x` with size 1 wherever it does not vary, and without dimensions if it is one number."""
    for dim in range(x.dim()):
        first = x.narrow(dim, 0, 1)
        x = first if x.stride(dim) == 0 or (x == first).all() else x
    return x.reshape(()) if x.numel() == 1 else x.contiguous()


def is_power_of_two(x: Tensor) -> bool:
    return bool((torch.frexp(x).mantissa == 0.5).all())
