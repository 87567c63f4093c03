"""The rules of the formats whose scales have a format too: MX and NVFP4."""

import math
from typing import ClassVar

import attrs
import torch
from torch import Tensor

from core.kernels import extremes
from core.kernels.rounding import binade
from core.kernels.scales import MIN_SCALE
from core.quant.format import Format
from core.quant.scale_rules import Fit, ScaleRule
from core.tensor import Grid
from core.tensor.minifloat import MINIFLOATS

MX_RULES = ("floor", "ceil", "even", "rceil")
_INT8_FRACTION_BITS = 6  # MX's integers stand for multiples of 2^-6
_E8M0_LARGEST = 2.0**127
_E4M3 = MINIFLOATS["e4m3fn"]


class BlockRule(ScaleRule):
    """It reads only each block's largest magnitude."""

    takes_any_order: ClassVar[bool] = True
    is_final: ClassVar[bool] = True
    scale_bits: ClassVar[int] = 8


@attrs.frozen
class SharedExponent(BlockRule):
    """A power of two in E8M0. A block of zeros gets 1, since the least scale is subnormal in float32, and slow."""

    rule: str

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        largest, top = _largest(rows), 2.0 ** math.floor(math.log2(form.highest))
        fraction_bits = _INT8_FRACTION_BITS if form.minifloat is None else form.minifloat.mantissa_bits
        if self.rule == "even":
            scale = binade(largest + binade(largest) * 2.0 ** -(fraction_bits + 1)) / top
        elif self.rule == "rceil":
            scale = _power_above(largest / form.highest)
        else:
            scale = (binade(largest) if self.rule == "floor" else _power_above(largest)) / top
        unit = 2.0**-_INT8_FRACTION_BITS if form.minifloat is None else 1.0
        scale = scale.clamp(unit / _E8M0_LARGEST, _E8M0_LARGEST / top)
        return torch.where(largest > 0, scale, 1.0), torch.zeros_like(scale)


@attrs.frozen
class TwoLevel(BlockRule):
    """A normal E4M3 number for each block, times one float32 for the tensor."""

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        largest = _largest(rows).nan_to_num(0.0)
        whole = (largest.amax() / (_E4M3.largest * form.highest)).clamp(min=MIN_SCALE)
        scales = Grid(scale=whole, bits=_E4M3.bits, kind="float", minifloat=_E4M3)
        scale = scales.steps(largest / form.highest).clamp(min=2.0 ** (1 - _E4M3.bias)) * whole
        return scale, torch.zeros_like(scale)


def _largest(rows: Tensor) -> Tensor:
    low, high = extremes(rows)
    return torch.maximum(-low, high)


def _power_above(x: Tensor) -> Tensor:
    below = binade(x)
    return torch.where(below < x, 2 * below, below)
