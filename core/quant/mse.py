"""The search for the scale with the least squared error."""

import itertools

import torch
from torch import Tensor

from core.kernels import extremes
from core.kernels.precision import widest_dtype
from core.quant.format import Format
from core.tensor.grid import snap

_BINS = 2048
_BINS_PER_CODE = 16  # enough where each of many channels has a scale
_MANY_ROWS = 16
_OCTAVES = 7  # how far below the full range the search goes
_PER_OCTAVE = 8
_ZERO_POINT_MOVES = (0, -1, 1, -2, 2, -3, 3)  # in sixteenths of the codes
_BLOCK = 1 << 18  # the most values worked on at once: they stay in the cache


def least_error_fit(rows: Tensor, form: Format, counts: Tensor | None) -> tuple[Tensor, Tensor]:
    low, high = extremes(rows)
    full, zero_point = form.fit(low, high)
    bins = _BINS if len(rows) < _MANY_ROWS else min(max(_BINS_PER_CODE << form.bits, _BINS // 8), _BINS)
    points, weights = _histogram(rows, low, high, counts, bins)
    per_octave = 1 if form.power_of_two else _PER_OCTAVE
    widest = torch.exp2(torch.log2(full).ceil()) if form.power_of_two else full
    shrink = torch.exp2(-torch.arange(_OCTAVES * per_octave + 1, device=rows.device, dtype=rows.dtype) / per_octave)
    candidates = shrink[:, None] * widest

    def best_of(scales: Tensor, zero_points: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's best among the pairs along dimension 0."""
        scales, zero_points = torch.broadcast_tensors(scales, zero_points)
        errors, size = [], max(_BLOCK // points.numel(), 1)
        for scale, zero_point in zip(scales.split(size), zero_points.split(size), strict=True):
            grid = form.grid(scale[..., None], form.whole_zero_point(zero_point[..., None]))
            miss = snap(points.expand(len(scale), -1, -1), grid).sub_(points).div_(widest[:, None])
            errors.append(miss.square_().mul_(weights).sum(2))
        chosen = torch.cat(errors).argmin(0, keepdim=True)
        return scales.gather(0, chosen)[0], zero_points.gather(0, chosen)[0]

    best, zero_point = best_of(candidates, zero_point)
    if not form.symmetric:  # the extremes say little about where most values lie
        moves = rows.new_tensor(_ZERO_POINT_MOVES) * max((form.max_code - form.min_code + 1) / 16, 1)
        moved = (zero_point + moves[:, None]).clamp(float(form.min_code), float(form.max_code))
        near = torch.minimum(best / shrink[1] * shrink[[1, 0, 2], None], widest)
        best, zero_point = best_of(near.repeat(len(moves), 1), moved.repeat_interleave(len(near), 0))
    # Scales are rounded up to a power of two later. From half an octave below, neither a running average nor the first
    # gradient step tips one over into the next.
    return (best * 0.5**0.5 if form.power_of_two else best), zero_point


def _histogram(rows: Tensor, low: Tensor, high: Tensor, counts: Tensor | None, bins: int) -> tuple[Tensor, Tensor]:
    """Each bin's mean and count. The mean, unlike the centre, keeps the zeros after a ReLU at zero."""
    if rows.shape[1] <= bins:
        return rows, torch.ones_like(rows) if counts is None else counts
    position = (rows - low[:, None]).mul_((bins / (high - low))[:, None])
    index = position.nan_to_num_(0.0).clamp_(0, bins - 1).long()
    # float64, because a float32 count stops growing at 2^24. Apple's GPUs lack the type.
    values = rows.to(widest_dtype(rows))
    empty = values.new_zeros(len(rows), bins)
    weights = values.new_ones(()).expand_as(values) if counts is None else counts.to(values.dtype)
    totals = empty.scatter_add(1, index, weights)
    means = empty.scatter_add(1, index, values if counts is None else values * weights) / totals.clamp(min=1e-6)
    return means.to(rows.dtype), totals.to(rows.dtype)


_SIGNED_SHARES = (1.06, 1.0, 0.94, 0.88, 0.82, 0.74)  # of the scale that clips nothing
_SIGNED_CHUNK = 1 << 17  # values, which stay in the cache for all trials


def least_error_with_sign(rows: Tensor, form: Format, counts: Tensor | None) -> tuple[Tensor, Tensor]:
    """For a signed scale. Each trial gives codes, and least squares then the best scale for those."""
    size, scales, zero_points = max(_SIGNED_CHUNK // max(rows.shape[1], 1), 1), [], []
    for start in range(0, len(rows), size):
        x = rows[start : start + size]
        weights = 1.0 if counts is None else counts[start : start + size]
        scale, zero_point = form.fit(*x.aminmax(dim=1))
        weighted, most, steps = x * weights, torch.zeros_like(scale), (x / scale[:, None]).nan_to_num_(0.0)
        for side, share in itertools.product((0.0, -1.0), _SIGNED_SHARES):
            codes = (steps / share).round_().clamp_(form.lowest - side, form.highest - side)
            product = (weighted * codes).sum(1)
            fitted = product / codes.square_().mul_(weights).sum(1)
            is_better = fitted * product > most  # what the codes explain of the squares
            most, scale = torch.where(is_better, fitted * product, most), torch.where(is_better, fitted, scale)
            zero_point = torch.where(is_better, side, zero_point)
        scales.append(scale)
        zero_points.append(zero_point)
    return torch.cat(scales), torch.cat(zero_points)
