"""The methods that change a quantized model's weights, and the recipe that joins them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from core._options import is_whole, require, strict_keywords
from core._torch import comes_from
from core.errors import CalibrationError, ConfigError, TraceError, UnsupportedError, warn
from core.graph.batches import Calls
from core.graph.inputs import Inputs, unwrap
from core.kernels.precision import exact_products
from core.nn import QuantLayer
from core.nn.composite import CompositeLayer, parameter_of
from core.nn.weighted import WeightedLayer
from core.ptq.batches import Batches, checked, first_calls, progress_bar, size_of
from core.ptq.calibration import checked_rule, set_scales, warn_of_losses
from core.ptq.equalization import equalize_regions
from core.ptq.feeds import Feed, changeable, feed_for
from core.ptq.headroom import Headroom
from core.ptq.moments import Moments, explains
from core.ptq.transaction import transaction
from core.ptq.weight_rounding import choose_weights
from core.quant import Quantizer, distributed
from core.quant.accumulators import accumulator_bits_of
from core.quant.base import not_calibrated
from core.quant.scale_rules import ScaleRule
from core.tensor import Grid
from core.tensor.quant_tensor import exact, grid_of

CACHE_BYTES = 1 << 30


@strict_keywords
def optimize(
    model: nn.Module,
    batches: Batches,
    *,
    scale: ScaleRule | None = None,
    cache_bytes: int = CACHE_BYTES,
    progress: bool = True,
) -> None:
    """Equalizes, calibrates, and then runs GPTQ and bias correction layer by layer. It is for float-trained weights.

    Args:
        model: A model with quantized layers. It is changed in place. One that still has its own code is not
            equalized, since its other methods could read the rescaled channels.
        batches: As for `calibrate`. They are read once.
        scale: As for `calibrate`. The default adds up to 50% to the least-error range of a float scale of 8 bits.
        cache_bytes: The most memory for the batches and their activations. Batches beyond it serve calibration alone.
        progress: Whether to show progress bars.
    """
    model, rule = _in_one_process(model), checked_rule(scale, "optimize")
    with _working_on(model, batches, cache_bytes) as (kept, rest, count):
        if not _has_own_code(model):
            with contextlib.suppress(TraceError):
                equalize_regions(model, kept, progress)
        set_scales(model, itertools.chain(kept, rest), rule or Headroom(), progress, count)
        _by_layer(model, kept, cache_bytes, progress, weights=True, biases=True)
        warn_of_losses(model, kept)


@strict_keywords
def equalize(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Cross-layer equalization: rescales channels between layers, so that fewer of them waste a shared range.

    Without quantizers, calls like these batches would give the same as before. Calibrate the model afterwards. The
    arguments are those of `optimize`. The rounding noise is estimated on the first 32 MiB of the batches.

    Raises:
        TraceError: `forward` cannot be recorded.
    """
    model = _in_one_process(model)
    with _working_on(model, batches, cache_bytes) as (kept, *_):
        equalize_regions(model, kept, progress)


@strict_keywords
def gptq(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Rounds each layer's weights so that its output, rather than each weight, stays close to the float model's.

    The model must be calibrated. The arguments are those of `optimize`.
    """
    model = _in_one_process(model)
    with _working_on(model, batches, cache_bytes) as (kept, *_):
        _by_layer(model, kept, cache_bytes, progress, weights=True, biases=False)


@strict_keywords
def correct_bias(model: nn.Module, batches: Batches, *, cache_bytes: int = CACHE_BYTES, progress: bool = True) -> None:
    """Adds to each layer's bias what quantization takes from its output on average. Run it once.

    The model must be calibrated. A layer without a bias uses the running mean of the batch norm after it, if there is
    one. The arguments are those of `optimize`.
    """
    model = _in_one_process(model)
    with _working_on(model, batches, cache_bytes) as (kept, *_):
        _by_layer(model, kept, cache_bytes, progress, weights=False, biases=True)


def _in_one_process(wrapped: nn.Module) -> nn.Module:
    model = unwrap(wrapped)
    distributed.require_whole(model)
    if distributed.is_distributed() and any(map(distributed.groups_of, wrapped.modules())):
        cause = "each rank would get weights of its own, from its own data."
        raise ConfigError(cause, "Do this before wrapping the model for distributed training.", type(model).__name__)
    return model


def _has_own_code(module: nn.Module) -> bool:
    """A quantized layer's code sees only that layer's inputs."""
    if isinstance(module, QuantLayer | CompositeLayer):
        return False
    return not comes_from(type(module), "core", "torch") or any(map(_has_own_code, module.children()))


@contextlib.contextmanager
def _working_on(
    model: nn.Module, batches: Any, cache_bytes: int
) -> Iterator[tuple[list[Inputs], Iterable[Inputs], int | None]]:
    """The batches that the cache holds, the others, and how many there are in all."""
    require(is_whole(cache_bytes) and cache_bytes >= 0, "ptq", "cache_bytes", cache_bytes, "a number of bytes")
    with torch.inference_mode(False), transaction(model, changeable(model)):
        calls = Calls(model, batches)
        kept, rest = first_calls(checked(model, calls), cache_bytes)
        if rest is not None:
            cause = f"the cache holds only the first {len(kept)} batches, so only those will change its weights."
            warn(cause, "Shuffle the data, or raise `cache_bytes`.", type(model).__name__)
        device = kept[0].tensors[0].device.type
        with exact_products(device):
            yield kept, rest or (), calls.count


def _by_layer(
    model: nn.Module, batches: list[Inputs], cache_bytes: int, progress: bool, weights: bool, biases: bool
) -> None:
    for path, module in model.named_modules():
        if isinstance(module, Quantizer) and not module.calibrated and not (weights and biases):
            raise not_calibrated(path)
    feed = feed_for(model, batches, cache_bytes - size_of(x for inputs in batches for x in inputs.tensors))
    description = "GPTQ" if weights else "Correcting biases"
    with progress_bar(feed.layers.items(), description, "layer", progress) as bar:
        for path, layer in bar:
            _fit_layer(feed, path, layer, weights, biases)


def _fit_layer(feed: Feed, path: str, layer: WeightedLayer, weights: bool, biases: bool) -> None:
    norm = feed.norm_after(path) if layer.bias is None else None
    weights = weights and layer.weight_quant is not None and feed.owns(parameter_of(layer, "weight"))
    biases = biases and (feed.owns(parameter_of(layer, "bias")) or norm is not None)
    if not weights and not biases:
        return
    moments, grid = Moments(layer, len(feed.batches), second=weights), None
    for x, wanted in feed.inputs(path):
        if not moments.count and not explains(layer, exact(x)):
            cause = "its results are not its `input_rows` times its weight, so its error cannot be estimated."
            raise UnsupportedError(cause, "Override `input_rows`, or derive it from QuantLayer to leave it out.", path)
        grid = grid or grid_of(x)
        moments.add(exact(x), wanted)
        if norm is not None and x.dim() != layer.weight.dim():  # the norm's channels are not the layer's
            norm, biases = None, False
    if not moments.count:
        return
    moments.finish(centred=biases)
    if not all(bool(x.isfinite().all()) for x in (moments.mean, moments.mean_miss, moments.gram)):
        raise CalibrationError("NaN or infinity reached it.", "Remove them from the data and the weights.", path)
    if weights:
        holders = Counter(child for module in feed.model.modules() for child in module.children())
        choose_weights(layer, moments, grid, refits=holders[layer.weight_quant] == 1)  # type: ignore[index]
    if biases:
        error = moments.mean_error(layer.weight if layer.weight_quant is None else exact(layer.quant_weight(grid)))
        if norm is None:
            _correct(layer, error, grid)
        else:
            norm.running_mean -= error  # type: ignore[operator]


def _correct(layer: Any, error: torch.Tensor, grid: Grid | None) -> None:
    """An output whose accumulator has no room for the new bias keeps the old one, rather than get other weights."""
    scale = None if accumulator_bits_of(layer.weight_quant) is None else layer._weight(grid).scale
    before = layer.bias.clone()
    layer.bias.add_(error)
    if scale is not None:
        layer.bias.copy_(torch.where((layer._weight(grid).scale == scale).flatten(), layer.bias, before))
