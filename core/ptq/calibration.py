"""Sets scales from data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from core._options import require, strict_keywords
from core.errors import CalibrationError, grouped_warnings, some_of, warn
from core.graph.batches import Calls
from core.graph.inputs import Inputs, unwrap
from core.graph.losses import LEAST_SAMPLES, find_losses
from core.graph.sites.examples import Ranges, remember_inputs, widen
from core.ptq.batches import Batches, checked, progress_bar, running
from core.ptq.headroom import Headroom
from core.ptq.transaction import transaction
from core.quant import Quantizer, distributed
from core.quant.base import not_calibrated
from core.quant.observer import Observer
from core.quant.provisional import quantizers_of
from core.quant.quantizers import TrackingQuantizer
from core.quant.scale_rules import ScaleRule, as_rule


@strict_keywords
def calibrate(
    model: nn.Module,
    batches: Batches,
    *,
    scale: ScaleRule | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> None:
    """Sets, in place, every scale that comes from data. Earlier scales, learned ones included, are replaced.

    The model runs in eval mode, so batch norm's statistics stay as they are. An error or Ctrl-C changes nothing.
    Past 2^19 values, a quantizer keeps both tails whole, and a seeded sample of the rest. It warns of a quantizer that
    destroys a part of its tensor, or leaves half of its codes unused.

    Args:
        model: A model with quantized layers.
        batches: A loader or a list of tensors, arrays, `(input, label)` pairs or dicts of keywords; one such batch
            alone; or a dataset of single samples.
        scale: A rule such as `Percentile(99.9)`, for all activations. None leaves each to its spec's.
        progress: Whether to show a progress bar.
        across_ranks: In a distributed run, every rank must make this call, and all get the scales of all their data.
            With False, a rank calibrates on its own.
    """
    require(isinstance(across_ranks, bool), "calibrate", "across_ranks", across_ranks, "True or False")
    wrapped, model, rule = model, unwrap(model), checked_rule(scale, "calibrate")
    groups = distributed.groups_within(wrapped) if across_ranks else []
    with distributed.resharding(model), transaction(model), distributed.resharding(model):
        calls = Calls(model, batches)
        head = set_scales(model, checked(model, calls), rule, progress, calls.count, groups)
        if not (distributed.is_distributed() and any(map(distributed.groups_of, wrapped.modules()))):
            warn_of_losses(model, head)


def checked_rule(scale: Any, verb: str) -> ScaleRule | None:
    rule: ScaleRule | None = as_rule(scale)
    require(rule is None or isinstance(rule, ScaleRule), verb, "scale", scale, "a rule, such as `Percentile(99.9)`")
    return rule


def set_scales(
    model: nn.Module, stream: Batches, rule: ScaleRule | None, progress: bool, count: int | None, groups: Any = ()
) -> list[Inputs]:
    """Returns the first few calls."""
    head: list[Inputs] = []
    ranges: Ranges = {}
    with (
        progress_bar(stream, "Calibrating", "batch", progress, count) as bar,
        _calibrating(quantizers_of(model), rule, groups),
        distributed.resharding(model),
        _failing_together(model, groups),
    ):
        for index, inputs in enumerate(bar):
            with running(model, inputs, index):
                inputs.cloned().call(model)
            if sum(each.batch_size for each in head) < LEAST_SAMPLES:
                head.append(inputs.cloned())
            widen(ranges, inputs)
    first = head[0]
    remember_inputs(model, first, ranges)
    try:  # layers remember their last input's grid, which was one batch's own until now
        first.take(min(first.batch_size, 2)).cloned().call(model)
    except Exception:  # the model takes only whole batches
        first.call(model)
    unreached = [path for path, each in model.named_modules() if isinstance(each, Quantizer) and not each.calibrated]
    if unreached:
        remedy = "If they serve optional arguments of `forward`, pass the batches as dicts."
        warn(f"no data reached {some_of(unreached)}, so they are still not calibrated.", remedy, type(model).__name__)
    return head


def observe(model: nn.Module, batches: Sequence[Inputs], rule: ScaleRule | None) -> dict[Any, Observer]:
    """Sets the scales for a trial. Returns what each quantizer has seen, so that another rule can be tried too."""
    quantizers = quantizers_of(model)
    with _calibrating(quantizers, rule, ()):
        for index, inputs in enumerate(batches):
            with running(model, inputs, index):
                inputs.cloned().call(model)
        observers = {x: x._observer for x in quantizers if isinstance(x, TrackingQuantizer) and x._observer}
    for quantizer in (x for x in observers if not x.calibrated):  # a branch that only other samples take
        quantizer.start_from(torch.ones_like(quantizer.scale), torch.zeros_like(quantizer.scale))
    return observers


def require_scales(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, Quantizer) and not module.calibrated:
            raise not_calibrated(path)


def warn_of_losses(model: nn.Module, calls: list[Inputs]) -> None:
    with grouped_warnings():
        for loss in find_losses(model, calls, is_real_data=True):
            warn(loss.cause, loss.remedy, loss.layer)


@contextlib.contextmanager
def _failing_together(model: nn.Module, groups: Sequence[Any]) -> Iterator[None]:
    """A rank that fails tells the others, which would otherwise wait for its statistics."""
    try:
        yield
    except Exception as error:
        distributed.gathered(str(error).partition("\n")[0], groups)
        raise
    if failures := [cause for cause in distributed.gathered(None, groups) if cause is not None]:
        remedy = "See that rank's error. The earlier scales are kept."
        raise CalibrationError(f"calibration failed on another rank: {failures[0]}", remedy, type(model).__name__)


@contextlib.contextmanager
def _calibrating(quantizers: Sequence[Quantizer], rule: ScaleRule | None, groups: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in quantizers:
            if isinstance(each, TrackingQuantizer) and each.is_activation:
                is_overruled = isinstance(rule, Headroom) and not rule.serves(each)
                stack.enter_context(each.calibrating(None if is_overruled else rule, groups))
            else:
                stack.enter_context(each.calibrating())
        yield
