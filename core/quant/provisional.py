"""Lets a model run before it is trained or calibrated."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from core.quant.base import Quantizer
from core.quant.quantizers import TrackingQuantizer
from core.quant.snapshot import Snapshot


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


@contextlib.contextmanager
def provisional_scales(model: nn.Module, *, for_all: bool = False, keep: bool = True) -> Iterator[None]:
    """Inside it, each quantizer that has no scale fits one to each batch.

    Args:
        model: Unless `keep` is False, a copy of the caller's.
        for_all: Whether those that have a scale do so too, so that no run depends on the one before.
        keep: Whether the scales stay afterwards. If not, their values do not matter, and any scale will do.
    """
    waiting = [each for each in quantizers_of(model) if for_all or not getattr(each, "has_scale", each.calibrated)]
    with contextlib.ExitStack() as stack:
        if not keep:
            stack.callback(Snapshot(part for each in waiting for part in each.modules()).restore)
        for each in waiting:
            if isinstance(each, TrackingQuantizer) and not keep:
                each.start_from(torch.ones_like(each.scale), torch.zeros_like(each.scale))
            else:
                stack.enter_context(each.calibrating())
        yield
