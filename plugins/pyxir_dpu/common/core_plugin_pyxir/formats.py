"""The DPU's one number format. A position `p` stands for the step `2**-p`."""

import math

from core import Grid
from core.quant import Int, Learned
from core_plugin_pyxir.limits import BITS

ACTIVATION = Int(BITS, signed=True, power_of_two=True, rounding="half_up")
WEIGHT = Int(BITS, narrow=False, power_of_two=True, rounding="half_away", scale=Learned())
BIAS = Int(BITS, power_of_two=True, rounding="half_away")


def position_of(grid: Grid) -> int:
    return round(-math.log2(float(grid.scale.max())))


def departures(grid: Grid, is_activation: bool) -> list[str]:
    """How a grid differs from the format. A constant's codes are stored, so it may round as it likes, and be narrow."""
    found = {
        f"{grid.bits} bit{'s' * (grid.bits > 1)}": grid.bits != BITS,
        "no sign": not grid.signed,
        "a zero point": grid.zero_point is not None,
        "a scale for each channel": not grid.per_tensor,
        "a scale that is no power of two": not grid.power_of_two,
        "a narrow range": is_activation and grid.narrow,
        f"{grid.rounding} rounding": is_activation and grid.rounding != "half_up",
    }
    return [what for what, holds in found.items() if holds]
