"""Keeps a layer's sums of products within an accumulator's width, for every input.

With `p` and `n` the sums of an output's positive and negative codes, its greatest sum is `high * p + low * n` and its
least `low * p + high * n`, for inputs from `low` to `high`. Those include 0, so every partial sum lies between the two.
"""

from typing import Any

import torch
from torch import Tensor

from core.kernels import native_for
from core.kernels.precision import widest_dtype
from core.kernels.rounding import rounded
from core.kernels.scales import MIN_SCALE
from core.quant.format import Format
from core.quant.quantizers import RuleQuantizer
from core.tensor import Grid, algebra

_HALVINGS = 14
_SPARE_OCTAVES = 8  # below the scale that holds the largest weight, where the search begins
_BIAS_MARGIN = 1 + 2.0**-20  # the bias's own quantizer divides in another order, which may round to the next code
_NATIVE_BITS = 24


def accumulator_bits_of(quantizer: Any) -> int | None:
    is_active = isinstance(quantizer, RuleQuantizer) and quantizer._bypass is None
    return quantizer.form.accumulator_bits if is_active else None


def input_range(grid: Grid) -> tuple[Any, Any]:
    """The least and the greatest input in steps, without a read from the device."""
    if grid.zero_point is None or not grid.per_tensor:
        return algebra.span(grid)
    zero_point = grid.zero_point.detach().reshape(())
    return grid.min_code - zero_point, grid.max_code - zero_point


def room(bits: int, bias: Tensor) -> tuple[Tensor, Tensor]:
    """How far the products may add up above and below zero, whether the integer `bias` comes first or last."""
    return 2 ** (bits - 1) - 1 - bias.clamp(min=0), 2 ** (bits - 1) + bias.clamp(max=0)


def _halfway(low: Tensor, high: Tensor) -> Tensor:
    """Between their bit patterns: about the geometric mean, and the same on every device."""
    a, b = (x.view(torch.int64 if x.dtype == torch.float64 else torch.int32) for x in (low, high))
    return (a + (b - a) // 2).view(low.dtype)


@torch.no_grad()
def least_scales(rows: Tensor, bias: Tensor | None, form: Format, input_grid: Grid) -> Tensor:
    """For each output, a scale at and above which its sums fit. Codes shrink as a scale grows, so it bisects.

    `rows` has each output's weights, and `bias` is in steps of the input.
    """
    assert form.accumulator_bits is not None
    (low, high), precise = input_range(input_grid), widest_dtype(rows)
    bias = rows.new_zeros(len(rows)) if bias is None else bias
    largest = rows.abs().amax(1).nan_to_num(0.0, 0.0)
    fitting = 2.5 * torch.maximum(largest, bias.abs()).clamp(min=MIN_SCALE)  # all codes are 0
    lower = (largest * 2.0 ** -(form.bits + _SPARE_OCTAVES)).clamp(min=MIN_SCALE)
    if form.bits <= _NATIVE_BITS and (native := native_for(rows, bias)):
        limits = form.lowest, form.highest, float(low), float(high), 2.0 ** (form.accumulator_bits - 1), _BIAS_MARGIN
        return native.bisect_scales(rows, (bias, lower, fitting), form.rounding, limits, _HALVINGS)  # type: ignore[no-any-return]
    for _ in range(_HALVINGS):
        scale = _halfway(lower, fitting)
        codes = rounded(rows / scale[:, None], form.rounding).clamp(form.lowest, form.highest)
        positive, negative = codes.clamp(min=0).sum(1, dtype=precise), codes.clamp(max=0).sum(1, dtype=precise)
        above, below = room(form.accumulator_bits, (bias.to(precise) / scale * _BIAS_MARGIN).round())
        fits = (high * positive + low * negative <= above) & (low * positive + high * negative >= -below)
        fitting, lower = torch.where(fits, scale, fitting), torch.where(fits, lower, scale)
    return fitting
