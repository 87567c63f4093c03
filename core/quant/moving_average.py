"""The exponential moving average (EMA) by which training batches set a scale."""

import collections
from typing import Any

import torch
from torch import Tensor

from core._torch import backward_task
from core.quant import distributed
from core.quant.reservoir import subsampled

MOMENTUM = 0.1  # the first ten batches get equal weights instead
_SAMPLE = 1 << 16  # values of a batch, for the search for the least error
_KEPT = 16  # calls of one quantizer before a backward pass


class MovingAverage:
    """Moves the state of a `TrackingQuantizer`.

    Gradient checkpointing repeats a call during backward, and that run must get the first one's scale. So recent scales
    are kept with their input's norm. The nearest norm counts, since some kernels do not repeat to the bit.
    """

    def __init__(self) -> None:
        self._recent: collections.deque[Tensor] = collections.deque(maxlen=_KEPT)

    @torch.no_grad()
    def update(self, quantizer: Any, x: Tensor) -> Any:
        """Averages in the fit to `x`, and returns the scale and the zero point for this call."""
        norm = torch.linalg.vector_norm(x, 1).float().nan_to_num()
        if backward_task() == -1:
            _average_in(quantizer, x)
            self._recent.appendleft(torch.stack([*quantizer.state, norm.expand_as(quantizer.scale)]))
        elif calls := [call for call in self._recent if call.device == x.device]:
            table = torch.stack(calls)
            return tuple(table[(table[:, 2, 0] - norm).abs().argmin(0, keepdim=True)][0, :2])
        return quantizer.state


def _average_in(quantizer: Any, x: Tensor) -> None:
    finite = x.nan_to_num(0.0, 0.0, 0.0)  # one batch that overflows must not ruin the scale for good
    if quantizer.is_activation and quantizer.seeks_least_error and x.numel():
        fit = quantizer.fit_to_rows(*subsampled(quantizer.form.rows(finite), _SAMPLE))
    else:
        fit = quantizer.fit_to(finite)
    groups = distributed.running_groups() if quantizer.is_activation else ()
    scale, zero_point, has_values = distributed.mean_fit(fit, bool(x.numel()), groups)
    quantizer.steps.add_(has_values)
    weight = torch.where(quantizer.scale > 0, (1 / quantizer.steps).clamp(min=MOMENTUM), 1.0) * (scale > 0)
    quantizer.scale.lerp_(scale, weight)
    if quantizer.zero_point is not None:
        quantizer.zero_point.lerp_(zero_point, weight)
