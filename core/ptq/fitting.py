"""Runs GPTQ and bias correction on one layer after another."""

import contextlib
import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import CalibrationError, TraceError, UnsupportedError
from core.nn.composite import parameter_of
from core.nn.weighted import WeightedLayer
from core.ptq.batches import progress_bar
from core.ptq.feeds import Feed
from core.ptq.graph_feed import GraphFeed
from core.ptq.holdout import Split, count_of
from core.ptq.hook_feed import HookFeed
from core.ptq.moments import Moments, explains
from core.ptq.originals import Originals
from core.ptq.weight_rounding import choose_weights, is_wide
from core.quant.accumulators import accumulator_bits_of
from core.tensor import Grid
from core.tensor.quant_tensor import exact, grid_of

_WIDE_EFFORT, _THOROUGH_EFFORT = 0.25, 3  # factors on the number of patches


def feed_for(model: nn.Module, data: Split, originals: Originals, cache_bytes: int) -> Feed:
    with contextlib.suppress(TraceError):
        return GraphFeed(model, data, originals, cache_bytes)
    return HookFeed(model, data, originals, cache_bytes)


def fit_layers(feed: Feed, progress: bool, weights: bool = True, biases: bool = True) -> None:
    with progress_bar(feed.layers, "GPTQ" if weights else "Correcting biases", "layer", progress) as bar:
        for path in bar:
            fit_layer(feed, path, weights, biases)
            feed.originals.release()


def fit_layer(feed: Feed, path: str, weights: bool = True, biases: bool = True, thorough: bool = False) -> None:
    """The layer must hold the float model's weights."""
    layer = feed.layers[path]
    norm = feed.norm_after(path) if layer.bias is None else None
    weights = weights and layer.weight_quant is not None and feed.owns(parameter_of(layer, "weight"))
    biases = biases and (feed.owns(parameter_of(layer, "bias")) or norm is not None)
    if not weights and not biases:
        return
    moments, grid, ranks = _moments(feed, path, weights, thorough)
    if not moments.count:
        return
    if norm is not None and ranks != {layer.weight.dim()}:  # the norm's channels are not the layer's
        biases = False
    moments.finish(centred=biases)
    if not moments.is_finite:
        raise CalibrationError("NaN or infinity reached it.", "Remove them from the data and the weights.", path)
    if weights:
        choose_weights(layer, moments, grid, has_own_quantizer(feed.model, layer), thorough)
    if biases:
        error = moments.mean_error(layer.weight if layer.weight_quant is None else exact(layer.quant_weight(grid)))
        if norm is None:
            _correct(layer, error, grid)
        else:
            norm.running_mean -= error  # type: ignore[operator]


def has_own_quantizer(model: nn.Module, layer: WeightedLayer) -> bool:
    holders: Counter[Any] = Counter(child for module in model.modules() for child in module.children())
    return holders[layer.weight_quant] == 1


def _moments(feed: Feed, path: str, second: bool, thorough: bool) -> tuple[Moments, Grid | None, set[int]]:
    """With the grid of the layer's input, and the ranks that the input has."""
    layer, grid, ranks = feed.layers[path], None, set[int]()
    to_learn, to_hold = (count_of([feed.batches[index] for index in part]) for part in (feed.fit, feed.held))
    effort = _WIDE_EFFORT if second and is_wide(layer.weight_quant) else _THOROUGH_EFFORT if thorough else 1
    moments = Moments(layer, to_learn, to_hold, second=second, effort=effort)
    to_fit = itertools.takewhile(lambda _: not moments.has_enough, feed.affordable())
    for index in itertools.chain(to_fit, itertools.takewhile(lambda _: moments.count, feed.held)):
        batch, is_held, count = feed.batches[index], index in feed.held, moments.count
        for x, wanted in feed.inputs(path, index):
            if not ranks and not explains(layer, exact(x)):
                cause = "its results are not its `input_rows` times its weight, so its error cannot be estimated."
                remedy = "Override `input_rows`, or derive it from QuantLayer to leave it out."
                raise UnsupportedError(cause, remedy, path)
            grid = grid or grid_of(x)
            ranks.add(x.dim())
            (moments.hold if is_held else moments.add)(exact(x), wanted, batch.batch_size)
        moments.samples += 0 if is_held else batch.batch_size
        moments.repeats += moments.count - count if index in feed.variations else 0
    return moments, grid, ranks


def _correct(layer: Any, error: Tensor, grid: Grid | None) -> None:
    """An output whose accumulator has no room for the new bias keeps the old one, rather than get other weights."""
    scale = None if accumulator_bits_of(layer.weight_quant) is None else layer._weight(grid).scale
    before = layer.bias.clone()
    layer.bias.add_(error)
    if scale is not None:
        layer.bias.copy_(torch.where((layer._weight(grid).scale == scale).flatten(), layer.bias, before))
