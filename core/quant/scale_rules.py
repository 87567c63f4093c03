"""The rules that set a scale.

A statistic is taken afresh at every forward for a weight. For an activation it is taken over all the data of
`core.calibrate`, or is an exponential moving average over training batches: a plain mean of the first 10, then with
momentum 0.1. There, NaN and infinity count as 0, and a batch of zeros is passed over.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

from core._options import is_real, is_whole, require, strict_options
from core.kernels import abs_mean, extremes
from core.quant.format import Format
from core.quant.mse import least_error_fit, least_error_with_sign

# The scale and the zero point of each row, both unrounded. A row with no range has scale 0.
Fit = tuple[Tensor, Tensor]


class ScaleRule(ABC):
    takes_any_order: ClassVar[bool] = False  # whether the order within a row cannot change the fit
    is_final: ClassVar[bool] = False  # whether its scales are used as they are, however small

    @abstractmethod
    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        """Fits `form` to each of `rows`. `counts` says how many values each stands for, if not one."""


def as_rule(rule: Any) -> Any:
    """Lets `scale=AbsMax` stand for `scale=AbsMax()`."""
    return rule() if isinstance(rule, type) and issubclass(rule, ScaleRule) else rule


def _as_floats(value: Any) -> Any:
    """Makes equal numbers equal in a checkpoint, whatever their type. Anything else is left for the validator."""
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if isinstance(value, list | tuple):
        return tuple(map(_as_floats, value))
    return float(value) if is_real(value) else value


@strict_options
@attrs.frozen
class Fixed(ScaleRule):
    """A given step, or one for each channel. An asymmetric grid takes its zero point from the data if none is given."""

    value: float | tuple[float, ...] = attrs.field(converter=_as_floats)
    zero_point: int | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        usable = all(is_real(value) and 2.0**-126 <= value <= 2.0**127 for value in self.values)
        require(usable and bool(self.values), self, "value", self.value, "a positive number that float32 can hold")
        require(self.zero_point is None or is_whole(self.zero_point), self, "zero_point", self.zero_point, "an integer")

    @property
    def values(self) -> tuple[float, ...]:
        return self.value if isinstance(self.value, tuple) else (self.value,)

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        scale = rows.new_tensor(self.values).expand(len(rows))
        if self.zero_point is None:
            return scale, float(form.min_code) - rows.amin(1).clamp(max=0) / scale
        return scale, torch.full_like(scale, float(self.zero_point))


@strict_options
@attrs.frozen
class AbsMax(ScaleRule):
    """The range ends at the largest magnitude."""

    takes_any_order: ClassVar[bool] = True

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        low, high = extremes(rows)
        bound = torch.maximum(-low, high)
        return form.fit(-bound, bound)


@strict_options
@attrs.frozen
class AbsMean(ScaleRule):
    """The range ends at the mean magnitude, which suits binary and ternary tensors."""

    takes_any_order: ClassVar[bool] = True

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        bound = abs_mean(rows) if counts is None else _mean(rows.abs(), counts)
        return form.fit(-bound, bound)


@strict_options
@attrs.frozen
class MinMax(ScaleRule):
    """The range holds the smallest value, the largest and zero."""

    takes_any_order: ClassVar[bool] = True

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        return form.fit(*extremes(rows))


@strict_options
@attrs.frozen
class Percentile(ScaleRule):
    """The range ends at a percentile of the magnitudes or, on an asymmetric grid, at that percentile of each side."""

    percentile: float = attrs.field(default=99.99, converter=_as_floats)

    def __attrs_post_init__(self) -> None:
        holds = is_real(self.percentile) and 50 <= self.percentile <= 100
        require(holds, self, "percentile", self.percentile, "a number from 50 to 100, such as 99.9")

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        high = _quantile(rows.abs() if form.symmetric else rows, self.percentile / 100, counts)
        low = -high if form.symmetric else -_quantile(-rows, self.percentile / 100, counts)
        sparse = (low >= 0) & (high <= 0)  # nearly all zeros: the few other values give the range
        return form.fit(torch.where(sparse, rows.amin(1), low), torch.where(sparse, rows.amax(1), high))


@strict_options
@attrs.frozen
class MeanSigma(ScaleRule):
    """The range holds the mean, plus and minus `sigmas` standard deviations."""

    sigmas: float = attrs.field(default=3.0, converter=_as_floats)

    def __attrs_post_init__(self) -> None:
        require(is_real(self.sigmas) and self.sigmas > 0, self, "sigmas", self.sigmas, "a positive number")

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        mean = _mean(rows, counts)
        deviation = _mean((rows - mean[:, None]).square(), counts).sqrt()
        return form.fit(mean - self.sigmas * deviation, mean + self.sigmas * deviation)


@strict_options
@attrs.frozen
class MSE(ScaleRule):
    """The range with the least mean squared quantization error.

    It tries scales 9% apart (or powers of two) down to 1/128 of the full range. In training it samples 2^16 values.
    """

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        return (least_error_with_sign if form.signed_scale else least_error_fit)(rows, form, counts)


def _as_start(init: Any) -> Any:
    return Fixed(init) if isinstance(init, int | float) else as_rule(init)


@strict_options
@attrs.frozen
class Learned(ScaleRule):
    """A scale trained by gradient descent.

    It starts from `init`, a number or another rule. For an activation that rule is averaged over the first `warmup`
    training batches, unless `core.calibrate` ran first, which takes `MSE()` for a number. The scale is then
    `start * 4 ** growth`, where the parameter `growth` starts at 0.
    """

    init: ScaleRule = attrs.field(factory=MSE, converter=_as_start)
    warmup: int = attrs.field(default=100, kw_only=True)

    def __attrs_post_init__(self) -> None:
        holds = isinstance(self.init, ScaleRule) and not isinstance(self.init, Learned)
        require(holds, self, "init", self.init, "a number, or a rule such as AbsMax()")
        require(is_whole(self.warmup) and self.warmup >= 1, self, "warmup", self.warmup, "a whole number from 1 up")

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        return self.init.fit(rows, form, counts)


def _mean(rows: Tensor, counts: Tensor | None) -> Tensor:
    return rows.mean(1) if counts is None else (rows * counts).sum(1) / counts.sum(1)


def _quantile(rows: Tensor, share: float, counts: Tensor | None) -> Tensor:
    """The smallest value that `share` of all do not exceed."""
    if counts is None:
        return rows.kthvalue(math.ceil(rows.shape[1] * share), 1).values
    ordered, order = rows.sort(1, descending=True)  # counted from the top, where float32 sums are still exact
    above = counts.gather(1, order).cumsum(1)
    return ordered.gather(1, (above <= above[:, -1:] * (1 - share)).sum(1, keepdim=True))[:, 0]
