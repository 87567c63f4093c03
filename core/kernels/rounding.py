"""The rounding modes. Each is exact for every float: `floor(x + 0.5)` is not, because the sum itself rounds."""

from collections.abc import Callable

import torch
from torch import Tensor

STOCHASTIC = "stochastic"
# A mode's name. For a minifloat whose widest step is 1: that name, its mantissa's bits and its finest step.
Mode = str | tuple[str, int, float]


def _half_up(x: Tensor) -> Tensor:
    below = torch.floor(x)
    return below.add_((x - below).ge_(0.5))


def _half_away(x: Tensor) -> Tensor:
    return _half_up(x.abs()).copysign_(x)


ROUNDING: dict[str, Callable[[Tensor], Tensor]] = {
    "half_even": torch.round,
    "half_up": _half_up,
    "half_away": _half_away,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "to_zero": torch.trunc,
}


def rounded(x: Tensor, mode: Mode) -> Tensor:
    """A new tensor."""
    if isinstance(mode, str):
        return _stochastic(x) if mode == STOCHASTIC else ROUNDING[mode](x)
    name, mantissa_bits, finest = mode
    step = (binade(x) * 2.0**-mantissa_bits).clamp(finest, 1.0)
    return rounded(x / step, name).mul_(step)


def _stochastic(x: Tensor) -> Tensor:
    below = torch.floor(x)
    return below.add_((x - below).gt_(torch.rand_like(x)))


def binade(x: Tensor) -> Tensor:
    """The largest power of two that `|x|` reaches, exactly. It is 0 for a subnormal number, and infinite for NaN."""
    integers, exponent = (torch.int64, 0x7FF << 52) if x.dtype == torch.float64 else (torch.int32, 0xFF << 23)
    return (x.detach().view(integers) & exponent).view(x.dtype)
