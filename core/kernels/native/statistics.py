"""The statistics behind a weight's scale, each in one pass."""

import numpy as np
import torch
from torch import Tensor

from core.kernels.native import loops
from core.kernels.native.layout import dense, inner_of
from core.kernels.native.threads import spread


def extremes_of(x: Tensor, inner: int, channels: int) -> np.ndarray:
    """For a dense tensor, as (2, channels)."""
    found, *others = spread(loops.extremes, x.numel(), x.data_ptr(), inner, channels)
    for other in others:
        found = np.stack([np.minimum(found[0], other[0]), np.maximum(found[1], other[1])])
    return found  # type: ignore[no-any-return]


def extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = dense(rows)
    low, high = extremes_of(rows, inner_of(rows, 0, len(rows)), len(rows))
    return torch.from_numpy(low), torch.from_numpy(high)


def abs_mean(rows: Tensor) -> Tensor:
    rows = dense(rows)
    totals = sum(spread(loops.abs_sums, rows.numel(), rows.data_ptr(), inner_of(rows, 0, len(rows)), len(rows)))
    return torch.from_numpy(totals / rows.shape[1]).float()


def bisect_scales(
    rows: Tensor, bounds: tuple[Tensor, ...], mode: str, limits: tuple[float, ...], halvings: int
) -> Tensor:
    """`bounds` are each row's bias, and the scales between which to search."""
    rows, (bias, lower, fitting) = rows.contiguous(), (each.numpy(force=True).copy() for each in bounds)
    spread(
        loops.bisection_loop(mode), rows.numel(), rows.data_ptr(), rows.shape[1], bias, lower, fitting, limits, halvings
    )
    return torch.from_numpy(fitting)
