"""A grid without its scale, and the place in a layer that a quantizer is built for."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from core._options import fills_new_fields
from core.errors import ConfigError
from core.kernels import STOCHASTIC
from core.quant.blocks import Blocks
from core.tensor import Grid
from core.tensor.minifloat import Minifloat


@attrs.frozen(kw_only=True)
class Role:
    """What a layer tells a spec about the tensor to quantize."""

    name: str  # for errors, such as "QuantLinear.weight_quant"
    kind: str = "activation"  # or "weight" or "bias"
    signed: bool = True
    channels: int | None = None
    axis: int = 0
    per_channel_remedy: str = "Pass `channels=` to the layer, or use one scale for the tensor."
    shape: tuple[int, ...] | None = None  # that of a weight or a bias
    features: int | None = -1  # the `Blocks.axis` of an activation's dynamic scales
    is_summed: bool = False  # whether it is the weight of a `WeightedLayer`


@fills_new_fields
@attrs.frozen(kw_only=True)
class Format:
    """A spec with every choice made. `channels` counts the scales, and is None for one or for dynamic ones."""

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
    minifloat: Minifloat | None = None
    blocks: Blocks | None = None
    dynamic: str | None = None
    overflow: str = "saturate"
    accumulator_bits: int | None = None
    scale_type: str | None = None
    signed_scale: bool = False  # the form is then asymmetric, with a zero point of 0 or -1
    min_code: int = attrs.field(init=False)
    max_code: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        unit = self.grid(torch.ones(()), None)
        object.__setattr__(self, "min_code", unit.min_code)
        object.__setattr__(self, "max_code", unit.max_code)

    @property
    def lowest(self) -> float:
        """The least value, in steps and before any zero point."""
        return float(self.min_code) if self.minifloat is None else -self.minifloat.largest

    @property
    def highest(self) -> float:
        return float(self.max_code) if self.minifloat is None else self.minifloat.largest

    def rows(self, x: Tensor, any_order: bool = False) -> Tensor:
        """`x` with one row for each scale. Unless `any_order` will do, the order does not depend on its layout."""
        x = x.detach()
        if self.blocks is not None:
            return self.blocks.rows(x).contiguous()
        if any_order and x.dim() == 4 and (self.channels is None or self.axis == 0) and x.stride(1) < x.stride(3):
            x = x.permute(0, 2, 3, 1)  # channels_last then needs no copy
        rows = x.reshape(1, -1) if self.channels is None else x.movedim(self.axis, 0).reshape(self.channels, -1)
        return rows.contiguous()

    def scale_shape(self, x: Tensor, quantizer: torch.nn.Module) -> tuple[int, ...]:
        if self.blocks is not None:
            return self._shape_by_block(self.blocks, x, quantizer)
        if self.channels is None:
            return ()
        if not -x.dim() <= self.axis < x.dim() or x.shape[self.axis] != self.channels:
            cause = f"it has {self.channels} scales for dimension {self.axis}, but got the shape {tuple(x.shape)}."
            raise ConfigError(cause, "Give the layer its input's number of channels.", quantizer)
        return (self.channels, *[1] * (x.dim() - 1 - self.axis % x.dim()))

    def _shape_by_block(self, blocks: Blocks, x: Tensor, quantizer: torch.nn.Module) -> tuple[int, ...]:
        if not -x.dim() <= (blocks.axis or 0) < x.dim():
            cause = f"its scales lie along a dimension that the shape {tuple(x.shape)} lacks."
            raise ConfigError(cause, "Pass a batch, or use one scale for the tensor.", quantizer)
        shape = blocks.scale_shape(tuple(x.shape))
        if self.channels is not None and math.prod(shape) != self.channels:
            cause = f"it has scales for {self.channels} groups, but got the shape {tuple(x.shape)}."
            raise ConfigError(cause, "Give the layer its input's number of channels, or use `dynamic=True`.", quantizer)
        return shape

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The unrounded scale and zero point whose range holds `low`, `high` and zero. An empty range gives scale 0."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.signed_scale:
            usual, mirrored = (
                torch.maximum(a / self.highest, b / self.lowest) for a, b in ((high, low), (-low, -high))
            )
            return torch.minimum(usual, mirrored), -(mirrored < usual).to(usual.dtype)
        if not self.symmetric:
            steps = float(self.max_code - self.min_code)
            scale = high / steps - low / steps
            return scale, float(self.min_code) - (low / scale).nan_to_num(0.0)
        scale = high / self.highest
        if self.signed:
            scale = torch.maximum(scale, low / self.lowest)
        return scale, torch.zeros_like(scale)

    def same_range(self, scale: Tensor, zero_point: Tensor, other: "Format") -> tuple[Tensor, Tensor]:
        """A fit to `other`, which differs in its width alone, as a fit to this format. Each bit halves the step."""
        if other.bits == self.bits:
            return scale, zero_point
        factor = 2.0 ** (self.bits - other.bits)
        return scale / factor, zero_point * factor

    def whole_zero_point(self, zero_point: Tensor) -> Tensor | None:
        low, high = (-1, 0) if self.signed_scale else (self.min_code, self.max_code)
        return None if self.symmetric else zero_point.round().clamp(float(low), float(high))

    def stored(self, scale: Tensor) -> Tensor:
        """`scale` as `scale_type` holds it, with a straight-through gradient."""
        if self.scale_type is None:
            return scale
        dtype, exact = getattr(torch, self.scale_type), scale.detach()
        info, digits = torch.finfo(dtype), 0
        if dtype == torch.float16 and not (self.symmetric or self.signed_scale):
            digits, (mantissa, exponent) = self.bits, torch.frexp(exact)
            exact = torch.ldexp((mantissa * 2 ** (11 - digits)).round(), exponent - 11 + digits)
        rounded = exact.clamp(max(info.tiny * info.eps, 2.0**-126), info.max / 2**digits).to(dtype).to(scale.dtype)
        return rounded + (scale - scale.detach())

    def grid(
        self, scale: Tensor, zero_point: Tensor | None, like: Tensor | None = None, training: bool = False
    ) -> Grid:
        """With `like`, the scale and the zero point have an entry for each of that tensor's blocks."""
        codes: dict[str, Any] = {"kind": self.kind, "bits": self.bits, "signed": self.signed, "narrow": self.narrow}
        if self.blocks is not None and like is not None:
            scale, shape = self.blocks.spread(scale, like.shape), like.shape
            zero_point = None if zero_point is None else self.blocks.spread(zero_point, shape)
            codes |= {"block": self.blocks.block(like.dim()), "dynamic": self.dynamic}
        codes["rounding"] = "half_even" if self.rounding == STOCHASTIC and not training else self.rounding
        return Grid(scale=scale, zero_point=zero_point, minifloat=self.minifloat, overflow=self.overflow, **codes)
