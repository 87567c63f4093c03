"""What the built-in quantizers with a width of their own share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import ConfigError, warn
from core.quant.learned_bits import LearnedBits, growth_for, slope_by_width, width_at
from core.quant.state import SavedQuantizer
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact


class SizedQuantizer(SavedQuantizer):
    """Its width is given, or else learned through the parameter `bit_growth`."""

    learned_bits: LearnedBits | None = None
    bit_growth: nn.Parameter
    frozen_bits: Tensor
    _free_options = ("min_bits", "max_bits")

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
        self.frozen_bits.copy_(torch.tensor([1, width]) * frozen)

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
