"""Reads many quantizers' scales at once, without running them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core.kernels import final_scale
from core.quant.base import Quantizer
from core.quant.quantizers import FixedQuantizer, TrackingQuantizer, holds_scale, share_with_scale


@torch.no_grad()
def current_scales(quantizers: Sequence[Quantizer], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The one scale that each quantizer would choose now, before its `constraint`, and whether it saw only zeros.

    A scale is 0 for one that is being calibrated or has seen no data, whose scale follows its tensor or a learned
    width, that has several, or that was not built from a spec. The number of torch calls does not grow with the
    quantizers, and none reads from the device, so a constraint can call this at every step.
    """
    scales = torch.tensor([_fixed(each) for each in quantizers], dtype=torch.float32, device=device)
    tracked: dict[int, Any] = {index: each for index, each in enumerate(quantizers) if _is_tracked(each)}
    zero, is_idle = scales.new_zeros(1), torch.zeros_like(scales, dtype=torch.bool)
    for power_of_two in (False, True):
        group = {index: each for index, each in tracked.items() if each.form.power_of_two == power_of_two}
        if group:
            members = group.values()
            steps = torch.stack([each.steps for each in members])
            fitted = torch.cat([each.scale for each in members]) / share_with_scale(steps)
            is_idle[list(group)] = fitted == 0
            of_zeros = scales.new_tensor([each.scale_of_zeros for each in members])
            growth = torch.cat([zero if each.growth is None else each.growth for each in members])
            found = final_scale(fitted, of_zeros, power_of_two, growth)
            scales[list(group)] = found * holds_scale(steps)
    return scales, is_idle


def _is_tracked(quantizer: Quantizer) -> bool:
    if not isinstance(quantizer, TrackingQuantizer):
        return False
    return quantizer.learned_bits is None and quantizer.form.channels is None and quantizer._observer is None


def _fixed(quantizer: Quantizer) -> float:
    if isinstance(quantizer, FixedQuantizer) and quantizer.form.channels is None:
        return quantizer.rule.values[0]
    return 0.0
