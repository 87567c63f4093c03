"""The methods that change a quantized model's weights, and the recipe that joins them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from core._options import is_real, is_whole, require, strict_keywords
from core.errors import ConfigError, warn
from core.graph.batches import Calls
from core.graph.inputs import Inputs, unwrap
from core.graph.isolation import release_memory
from core.kernels.precision import exact_products
from core.ptq.batches import Batches, checked, first_calls, size_of
from core.ptq.calibration import checked_rule, require_scales, warn_of_losses
from core.ptq.fitting import feed_for, fit_layers
from core.ptq.holdout import split
from core.ptq.optimization import Optimization, Options, equalize_all, rescalable, run_steps
from core.ptq.originals import Originals
from core.ptq.transaction import transaction
from core.quant import distributed
from core.quant.scale_rules import ScaleRule

CACHE_BYTES = 1 << 30


@strict_keywords
def optimize(
    model: nn.Module,
    batches: Batches,
    *,
    effort: str = "normal",
    time_budget: float | None = None,
    scale: ScaleRule | None = None,
    cache_bytes: int = CACHE_BYTES,
    progress: bool = True,
) -> Optimization:
    """Equalizes, calibrates, and runs GPTQ and bias correction. It is for float-trained weights.

    A part of the data is held out, and a step that does not help there is undone. It warns below 32 samples.

    Args:
        model: A model with quantized layers. It is changed in place.
        batches: As for `calibrate`. They are read once.
        effort: `"high"` then learns the rounding and the clipping, block by block.
        time_budget: The seconds, from the start of the call, within which the high effort ends. The other steps
            always finish. None is 1,000, or 2.2 times what those steps took if that is more.
        scale: As for `calibrate`. The default tries up to 50% of headroom, and no clipping, for float scales of 8 bits.
        cache_bytes: The most memory for the batches and their activations. Batches beyond it serve calibration alone.
        progress: Whether to show progress bars.

    Returns:
        What each step gained. It prints as a table.
    """
    require(effort in ("normal", "high"), "optimize", "effort", effort, "'normal' or 'high'")
    is_time = time_budget is None or time_budget == torch.inf or (is_real(time_budget) and time_budget > 0)
    require(is_time, "optimize", "time_budget", time_budget, "a positive number of seconds")
    require(
        time_budget is None or effort == "high", "optimize", "time_budget", time_budget, "None at the normal effort"
    )
    model, rule = in_one_process(model), checked_rule(scale, "optimize")
    with _working_on(model, batches, cache_bytes) as (kept, rest, count):
        options = Options(
            rule=rule, is_high=effort == "high", time_budget=time_budget, cache_bytes=cache_bytes, progress=progress
        )
        result = run_steps(model, kept, rest, count, options)
        release_memory()
        warn_of_losses(model, kept)
    release_memory()
    return result


@strict_keywords
def equalize(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Rescales channels between layers, and between norms and layers, so that fewer of them waste a shared range.

    Without quantizers, calls like these batches would give the same as before. Calibrate the model afterwards. The
    arguments are those of `optimize`. The rounding noise is estimated on a part of the batches, if they are many.

    Raises:
        TraceError: `forward` cannot be recorded, and no linear layer can be equalized without that.
    """
    model = in_one_process(model)
    with _working_on(model, batches, cache_bytes) as (kept, *_):
        equalize_all(model, split(model, kept, holds_out=False), progress, is_asked=True)


@strict_keywords
def gptq(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Rounds each layer's weights so that its output, rather than each weight, stays close to the float model's.

    The model must be calibrated. A part of the data is held out, and says how far to trust the rest. The arguments are
    those of `optimize`.
    """
    _fit(in_one_process(model), batches, cache_bytes, progress, weights=True)


@strict_keywords
def correct_bias(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Adds to each layer's bias what quantization takes from its output on average. Run it once.

    The model must be calibrated. A layer without a bias uses the running mean of the batch norm after it, if there is
    one. The arguments are those of `optimize`.
    """
    _fit(in_one_process(model), batches, cache_bytes, progress, weights=False)


def _fit(model: nn.Module, batches: Batches, cache_bytes: int, progress: bool, weights: bool) -> None:
    with _working_on(model, batches, cache_bytes) as (kept, *_):
        require_scales(model)
        room = cache_bytes - size_of(x for inputs in kept for x in inputs.tensors)
        feed = feed_for(model, split(model, kept, holds_out=weights), Originals().fill(model), room)
        fit_layers(feed, progress, weights, biases=not weights)


def in_one_process(wrapped: nn.Module) -> nn.Module:
    model = unwrap(wrapped)
    distributed.require_whole(model)
    if distributed.is_distributed() and any(map(distributed.groups_of, wrapped.modules())):
        cause = "each rank would get weights of its own, from its own data."
        raise ConfigError(cause, "Do this before wrapping the model for distributed training.", type(model).__name__)
    return model


@contextlib.contextmanager
def _working_on(
    model: nn.Module, batches: Any, cache_bytes: int
) -> Iterator[tuple[list[Inputs], Iterable[Inputs], int | None]]:
    """The batches that the cache holds, the others, and how many there are in all."""
    require(is_whole(cache_bytes) and cache_bytes >= 0, "ptq", "cache_bytes", cache_bytes, "a number of bytes")
    with torch.inference_mode(False), transaction(model, rescalable(model)):
        calls = Calls(model, batches)
        kept, rest = first_calls(checked(model, calls), cache_bytes)
        if rest is not None:
            cause = f"the cache holds only the first {len(kept)} batches, so only those will change its weights."
            warn(cause, "Shuffle the data, or raise `cache_bytes`.", type(model).__name__)
        device = kept[0].tensors[0].device.type
        with exact_products(device):
            yield kept, rest or (), calls.count
