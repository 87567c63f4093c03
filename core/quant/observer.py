"""Gathers what a quantizer sees during calibration."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core.errors import CalibrationError
from core.kernels import extremes
from core.quant import distributed
from core.quant.reservoir import Reservoir, subsampled
from core.quant.scale_rules import Fit, ScaleRule

_PASSING_SAMPLE = 1 << 16  # values of a batch, for the scale that the layers after the quantizer see


class Observer:
    """The state of one calibration of a `TrackingQuantizer`, which each method takes."""

    def __init__(self) -> None:
        self._values = Reservoir()
        self._last_weight: tuple[Tensor, Fit] | None = None

    def observe(self, quantizer: Any, x: Tensor) -> Any:
        """Takes note of `x`, and returns the fit to `x` alone, so that the order of the batches does not matter."""
        last = self._last_weight
        if last is not None and torch.equal(last[0], x):  # a weight comes again with every batch, and counts once
            return last[1]
        if not x.numel():
            return quantizer.fit_to(x)
        rows = quantizer.form.rows(x)
        if not bool(torch.stack(extremes(rows)).isfinite().all()):
            remedy = "Remove NaN and infinity from the data and the weights. The earlier scales are kept."
            if not rows.isnan().any() and not (rows == torch.inf).any():
                remedy += (
                    " If this is an attention mask, no grid holds its -inf: use -30, or leave this tensor in float."
                )
            raise CalibrationError("NaN or infinity reached it during calibration.", remedy, quantizer)
        if quantizer.is_activation:
            self._values.add(rows)
            return quantizer.fit_to_rows(*subsampled(rows, _PASSING_SAMPLE))
        if last is not None:  # several weights share this quantizer
            if not self._values:
                self._values.add(quantizer.form.rows(last[0]))
            self._values.add(rows)
        self._last_weight = x.detach(), quantizer.fit_to_rows(rows)
        return self._last_weight[1]

    def result(self, quantizer: Any, rule: ScaleRule | None, groups: Sequence[Any]) -> Any:
        """The fit to all that was seen, for an activation by all ranks in `groups`. None if nothing was."""
        summary = self._values.summary() if self._values else None
        if quantizer.is_activation:
            summary = distributed.pooled(summary, groups, quantizer.scale.device)
        if summary is not None:
            return quantizer.fit_to_rows(*summary, rule)
        return None if self._last_weight is None else self._last_weight[1]
