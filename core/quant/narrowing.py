"""Quantizers that have no scale of their own: they drop bits from the integers that they are given."""

from typing import Any

from torch import Tensor

from core.errors import ConfigError
from core.quant.learned_bits import SizedQuantizer
from core.tensor import Grid, algebra


class _NarrowingQuantizer(SizedQuantizer):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def _integers(self, input_grid: Grid | None) -> Grid:
        """The input's grid, as plain integers without a zero point."""
        if input_grid is not None and input_grid.guessed:
            cause = "its input's width is a guess, since torch.compile cannot compare the scales of a sum or a `cat`."
            raise ConfigError(cause, "Join the tensors in a layer with an `input_quant`, or do not compile.", self)
        grid = input_grid and algebra.covering(input_grid.scale, *algebra.span(input_grid), input_grid)
        if grid is None:
            raise ConfigError(
                "it drops bits from integers, but its input lies on no integer grid.",
                "Set `return_quant_tensor=True` on the layers before it, from the last quantizer on. A layer with "
                "weights needs `bias=False` or an `IntBias`, and an average pool one divisor for all its windows.",
                self,
            )
        if grid.signed and self.bits == 1:
            raise ConfigError("its input is signed, and one bit holds no signed integer.", "Keep 2 bits or more.", self)
        return grid


class TruncQuantizer(_NarrowingQuantizer):
    """Keeps the highest bits: an arithmetic shift to the right."""

    def description(self) -> dict[str, Any]:
        return {"kind": "trunc"} | self._describe_bits(self.bits)

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        wide = self._integers(input_grid)
        shift = max(wide.bits - (self.bits if self.learned_bits is None else self._bits_now()), 0)
        scale = wide.scale * 2.0**shift
        return Grid(scale=scale, bits=wide.bits - shift, signed=wide.signed, rounding="floor", shift=shift)


class ClampQuantizer(_NarrowingQuantizer):
    """Keeps the lowest bits, and saturates."""

    def description(self) -> dict[str, Any]:
        return {"kind": "clamp", "bits": self.bits}

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        wide = self._integers(input_grid)
        return Grid(scale=wide.scale, bits=min(wide.bits, self.bits), signed=wide.signed)
