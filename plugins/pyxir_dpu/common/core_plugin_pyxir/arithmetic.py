"""The DPU's arithmetic on real values, for the layers and the placeholders. The simulator uses none of it."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

LEAKY_SLOPE = 26 / 256
NOMINAL_SLOPE = 0.1  # what a file says, and the only slope that PyXIR gives to the DPU

# By the side of a square window: the multiplier, and the shift after it.
_POOL_FACTORS = {3: (7, 6), 5: (10, 8), 6: (7, 8), 7: (21, 10), 14: (21, 12)}


def rounded(x: Tensor, position: int) -> Tensor:
    """To 8 bits. In float64, adding the half rounds nothing that matters."""
    return ((x.double() * 2.0**position + 0.5).floor().clamp(-128, 127) * 2.0**-position).float()


def pool_factor(height: int, width: int) -> tuple[int, int]:
    """The `m` and `s` with which the DPU takes `m / 2**s` for one over the window's area."""
    if height == width and height in _POOL_FACTORS:
        return _POOL_FACTORS[height]
    area = height * width
    shift = math.ceil(math.log2(128 * area)) - 1  # the finest fractions include all the others
    multiplier = round(2**shift / area)
    while multiplier % 2 == 0:
        multiplier, shift = multiplier // 2, shift - 1
    return multiplier, shift


def average(x: Tensor, kernel: Sequence[int], strides: Sequence[int], padding: Sequence[int] = (0, 0)) -> Tensor:
    """Unrounded. float32 holds a window's sum times the multiplier exactly."""
    multiplier, shift = pool_factor(*kernel)
    return F.avg_pool2d(x, [*kernel], [*strides], [*padding], divisor_override=1) * (multiplier / (1 << shift))


def leaky(x: Tensor) -> Tensor:
    """A product that float32 cannot hold goes to the float below, so that it never lands on the rounding tie above."""
    y = F.leaky_relu(x, LEAKY_SLOPE)
    with torch.no_grad():
        # 26/256 is 1/8 - 1/32 + 1/128, and in this order each subtraction is exact.
        excess = y - x / 8 + x / 32 - x / 128
        correction = torch.where((x < 0) & (excess > 0), torch.nextafter(y, x) - y, 0.0)
    return y + correction
