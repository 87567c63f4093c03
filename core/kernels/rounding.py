"""The rounding modes. Each is exact for every float: `floor(x + 0.5)` is not, because the sum itself rounds."""

from collections.abc import Callable

import torch
from torch import Tensor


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
