"""A grid without its scale, and the place in a layer that a quantizer is built for."""

from typing import Any

import attrs
import torch
from torch import Tensor

from core._options import fills_new_fields
from core.errors import ConfigError
from core.tensor import Grid


@attrs.frozen(kw_only=True)
class Role:
    """What a layer tells a spec about the tensor to quantize."""

    name: str  # for errors, such as "QuantLinear.weight_quant"
    kind: str = "activation"  # or "weight" or "bias"
    signed: bool = True
    channels: int | None = None
    axis: int = 0
    per_channel_remedy: str = "Pass `channels=` to the layer, or use one scale for the tensor."


@fills_new_fields
@attrs.frozen(kw_only=True)
class Format:
    """A spec with every choice made. `channels` is None for one scale per tensor."""

    bits: int
    signed: bool
    narrow: bool
    kind: str = "int"
    symmetric: bool = True
    power_of_two: bool = False
    rounding: str = "half_even"
    channels: int | None = None
    axis: int = 0
    pair_limit: int | None = None
    min_code: int = attrs.field(init=False)
    max_code: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        unit = self.grid(torch.ones(()), None)
        object.__setattr__(self, "min_code", unit.min_code)
        object.__setattr__(self, "max_code", unit.max_code)

    def rows(self, x: Tensor, any_order: bool = False) -> Tensor:
        """`x` with one row for each scale. Unless `any_order` will do, the order does not depend on its layout."""
        x = x.detach()
        if any_order and x.dim() == 4 and (self.channels is None or self.axis == 0) and x.stride(1) < x.stride(3):
            x = x.permute(0, 2, 3, 1)  # channels_last then needs no copy
        rows = x.reshape(1, -1) if self.channels is None else x.movedim(self.axis, 0).reshape(self.channels, -1)
        return rows.contiguous()

    def scale_shape(self, x: Tensor, quantizer: torch.nn.Module) -> tuple[int, ...]:
        if self.channels is None:
            return ()
        if not -x.dim() <= self.axis < x.dim() or x.shape[self.axis] != self.channels:
            cause = f"it has {self.channels} scales for dimension {self.axis}, but got the shape {tuple(x.shape)}."
            raise ConfigError(cause, "Give the layer its input's number of channels.", quantizer)
        return (self.channels, *[1] * (x.dim() - 1 - self.axis % x.dim()))

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The unrounded scale and zero point whose range holds `low`, `high` and zero. An empty range gives scale 0."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if not self.symmetric:
            steps = float(self.max_code - self.min_code)
            scale = high / steps - low / steps
            return scale, float(self.min_code) - (low / scale).nan_to_num(0.0)
        scale = high / float(self.max_code)
        if self.signed:
            scale = torch.maximum(scale, low / float(self.min_code))
        return scale, torch.zeros_like(scale)

    def same_range(self, scale: Tensor, zero_point: Tensor, other: "Format") -> tuple[Tensor, Tensor]:
        """A fit to `other`, which differs in its width alone, as a fit to this format. Each bit halves the step."""
        if other.bits == self.bits:
            return scale, zero_point
        factor = 2.0 ** (self.bits - other.bits)
        return scale / factor, zero_point * factor

    def whole_zero_point(self, zero_point: Tensor) -> Tensor | None:
        return None if self.symmetric else zero_point.round().clamp(float(self.min_code), float(self.max_code))

    def grid(self, scale: Tensor, zero_point: Tensor | None) -> Grid:
        codes: dict[str, Any] = {"kind": self.kind, "bits": self.bits, "signed": self.signed, "narrow": self.narrow}
        return Grid(scale=scale, zero_point=zero_point, rounding=self.rounding, **codes)
