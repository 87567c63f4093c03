"""What the built-in quantizers with a width of their own share."""

from typing import Any

import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.quant.learned_bits import LearnedBits, slope_by_width, width_at
from core.quant.state import SavedQuantizer
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact


class SizedQuantizer(SavedQuantizer):
    """Its width is given, or else learned through the parameter `bit_growth`."""

    learned_bits: LearnedBits | None = None
    bit_growth: nn.Parameter

    def learn_bits(self, bits: LearnedBits) -> None:
        self.learned_bits, self.bit_growth = bits, nn.Parameter(torch.zeros(1, dtype=torch.float32))

    def width(self) -> Tensor:
        """The learned width, with its gradient."""
        assert self.learned_bits is not None
        return width_at(self.learned_bits, self.bit_growth)

    def _bits_now(self) -> int:
        """The learned width. It is read from the device, since a grid holds a number."""
        with torch.no_grad():
            bits: Any = self.width().tolist()
        if bits != bits:
            remedy = "Training has diverged: go back to an earlier checkpoint."
            raise ConfigError("its learned bit width is NaN.", remedy, self)
        return int(bits)

    def _describe_bits(self, given: int) -> int | str:
        bits = self.learned_bits
        return given if bits is None else f"learned from {bits.initial} within {bits.min_bits}..{bits.max_bits}"

    def extra_repr(self) -> str:
        is_known = self.learned_bits is not None and not self.bit_growth.is_meta
        return super().extra_repr() + (f", now {self.width().item():g} bits" if is_known else "")

    @torch.no_grad()
    def reset(self) -> None:
        if self.learned_bits is not None:
            self.bit_growth.zero_()

    def _quantized(
        self, x: Tensor | QuantTensor, input_grid: Grid | None, min_scale: Tensor | None, relu: bool
    ) -> QuantTensor:
        result = super()._quantized(x, input_grid, min_scale, relu)
        if self.learned_bits is None or not (torch.is_grad_enabled() and self.bit_growth.requires_grad):
            return result
        y, width = exact(result), self.width()
        slope = slope_by_width(exact(x).relu() if relu else exact(x), y, result.grid, keeps_step=not self.widens)
        return QuantTensor(y + slope * (width - width.detach()), result.grid, result._dtype)


def learning_bits(model: nn.Module) -> dict[str, SizedQuantizer]:
    """By path, the quantizers whose width is learned."""
    return {path: x for path, x in model.named_modules() if isinstance(x, SizedQuantizer) and x.learned_bits}
