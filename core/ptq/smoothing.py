"""Equalization for transformers: moves outliers between the inputs and the weights of linear layers.

SmoothQuant (Xiao et al., 2023) and AWQ (Lin et al., 2024) take a power of each channel's size as its factor. Here the
factors minimize the rounding noise of the formats that the model has, be they per tensor, per token or in groups.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.errors import CalibrationError
from core.graph.inputs import Inputs
from core.nn.bypass import Bypass
from core.nn.gain import ChannelGain
from core.ptq.balance import Noise, half_range, largest, least_noise
from core.ptq.batches import progress_bar, running
from core.ptq.stacks import stacks_of
from core.ptq.symmetries import Pair, find_pairs
from core.ptq.weight_rounding import is_wide
from core.quant.format import Format
from core.quant.provisional import quantizers_of
from core.quant.quantizers import RuleQuantizer, TrackingQuantizer
from core.tensor.quant_tensor import exact

_TOKENS = 64  # that stand for a tensor with dynamic scales
_WEIGHTS, _WIDE_WEIGHTS = 1 << 19, 1 << 16  # that stand for a layer's
_PEAK_FLOOR, _VARIANCE_FLOOR = 1.0, 0.1  # times the median channel's, for one that was quiet on this data
_WORTH_A_PRODUCT = 0.2  # the share of the noise that a gain must remove, and all gains of the whole model's
_TINY = 1e-30


class _Seen:
    """The input of some linear layers in the float model, and the quantizers that round it."""

    def __init__(self, sink: Any, batches: int) -> None:
        self.sums, self.squares = sink.weight.new_zeros(2, sink.in_features, dtype=torch.float32)
        # For each sign and channel, the peaks of the two samples in which it was largest.
        self._peaks = self.sums.new_zeros(2, 2, sink.in_features)
        self.count, self.tokens, self.quantizers = 0, list[Tensor](), list[RuleQuantizer]()
        self._per_batch = max(_TOKENS // batches, 1)

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        if len(rows):
            low, high = rows.view(len(x) if x.dim() > 1 else 1, -1, rows.shape[1]).aminmax(dim=1)
            self._peaks = torch.cat([self._peaks, torch.stack([high, -low])], 1).topk(2, dim=1).values
            self.sums, self.squares = self.sums + rows.sum(0), self.squares + rows.square().sum(0)
            self.count += len(rows)
            generator = torch.Generator("cpu").manual_seed(self.count)
            self.tokens.append(rows[torch.randint(len(rows), (self._per_batch,), generator=generator, device="cpu")])

    def peaks(self, symmetric: bool) -> Tensor:
        """What each channel may reach on each side. Any may do what one did in a single sample, as after GELU."""
        first, second = (self._peaks.amax(0, keepdim=True) if symmetric else self._peaks).unbind(1)
        surprise = (first - 2 * second).amax(1, keepdim=True)
        return first.hypot(surprise.maximum(_PEAK_FLOOR * first.median(1, keepdim=True).values))  # type: ignore[no-any-return]

    @property
    def variance(self) -> Tensor:
        return (self.squares / self.count - 0.99 * (self.sums / self.count).square()).clamp(min=0)  # type: ignore[no-any-return]


def smooth(
    model: nn.Module, batches: Sequence[Inputs], done: Collection[str], within_blocks: bool, progress: bool
) -> bool:
    """Returns whether it found anything to rescale.

    Args:
        model: It is changed in place, and its scales that no longer fit are cleared.
        batches: The data.
        done: The paths of the layers whose inputs are balanced already.
        within_blocks: Whether to keep to the insides of repeated blocks, which no other method of a model reads.
        progress: Whether to show a progress bar.
    """
    unset = {each for each in model.modules() if isinstance(each, ChannelGain) and each.gain is None}
    for each in unset:
        each.gain = next(model.parameters()).new_ones(each.features)
    with Bypass(model).of_all():
        pairs = _pairs(model, batches[0], done)
        if within_blocks:
            blocks = [set(block.modules()) for stack in stacks_of(model) for block in stack]
            pairs = [pair for pair in pairs if any({pair.source, *pair.sinks} <= block for block in blocks)]
        inputs = _survey(model, batches, pairs, progress) if pairs else {}
    total, products = 0.0, dict[Pair, tuple[Tensor, float]]()
    for pair in reversed(pairs):  # a layer's rows are rescaled before its columns are weighed
        factors, before, after = _best_factors(pair, inputs[pair])
        if pair.source in unset:
            products |= {pair: (factors, before - after)} if after < (1 - _WORTH_A_PRODUCT) * before else {}
        elif after < before:
            _rescale(pair, factors, inputs[pair])
        total += before if pair.source in unset else min(before, after)
    if sum(saved for _, saved in products.values()) > _WORTH_A_PRODUCT * total:
        for pair, (factors, _) in products.items():
            _rescale(pair, factors, inputs[pair])
            unset.discard(pair.source)
    for each in unset:
        each.gain = None
    return bool(pairs)


def _best_factors(pair: Pair, seen: _Seen) -> tuple[Tensor, float, float]:
    """With the noise before and after."""
    noises = [functools.partial(_by_input, each, pair) for each in _noises(pair, seen)]
    factors = least_noise(noises, pair.count, pair.channels.device)
    before, after = (sum(float(noise(x)) for noise in noises) for x in (torch.ones_like(factors), factors))
    return factors, before, after


def _rescale(pair: Pair, factors: Tensor, seen: _Seen) -> None:
    pair.rescale(factors)
    of_weights = [getattr(layer, "weight_quant", None) for layer in (pair.source, *pair.sinks)]
    for quantizer in (*of_weights, *seen.quantizers, getattr(pair.source, "output_quant", None)):
        if isinstance(quantizer, TrackingQuantizer):
            quantizer.forget_scale()


def _pairs(model: nn.Module, inputs: Inputs, done: Collection[str]) -> list[Pair]:
    """The search keeps a whole backward pass, so it gets as little as the model takes: two samples, of few tokens."""
    for shortened in (lambda x: x.take(min(x.batch_size, 2)), _first_tokens):
        with contextlib.suppress(Exception):
            (less := shortened(inputs)).cloned().call(model)
            inputs = less
    return find_pairs(model, inputs, done)


def _first_tokens(inputs: Inputs) -> Inputs:
    return inputs.replace([x[:, :_TOKENS] if x.dim() == 2 and not x.is_floating_point() else x for x in inputs.tensors])


def _survey(model: nn.Module, batches: Sequence[Inputs], pairs: Sequence[Pair], progress: bool) -> dict[Pair, _Seen]:
    seen = {pair: _Seen(pair.sinks[0], len(batches)) for pair in pairs}
    recent: list[tuple[Any, Tensor]] = []  # the last quantizers that ran, with their tensors' sizes

    def note_quantizer(quantizer: RuleQuantizer, args: Any) -> None:
        recent[:] = [*recent[-7:], (quantizer, _fingerprint(args[0]))]

    def note(pair: Pair, layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        x = exact((*args, *kwargs.values())[0])
        if layer is pair.sinks[0]:
            seen[pair].add(x)
        own = _fingerprint(x) if recent else None
        found = [each for each, other in recent if torch.equal(own, other)]  # type: ignore[arg-type]
        seen[pair].quantizers = list(dict.fromkeys([*seen[pair].quantizers, *found]))

    with contextlib.ExitStack() as hooks, progress_bar(batches, "Smoothing", "batch", progress) as bar:
        for pair in pairs:
            for sink in pair.sinks:
                hooks.enter_context(sink.register_forward_hook(functools.partial(note, pair), with_kwargs=True))
        with contextlib.ExitStack() as first:
            for each in (x for x in quantizers_of(model) if isinstance(x, RuleQuantizer) and x.is_activation):
                first.enter_context(each.register_forward_pre_hook(note_quantizer))
            for index, inputs in enumerate(bar):
                with running(model, inputs, index):
                    inputs.cloned().call(model)
                first.close()
                recent.clear()
    if not all(bool(each.squares.isfinite().all()) for each in seen.values()):
        cause = "NaN or infinity came up while the model ran on the data."
        raise CalibrationError(cause, "Remove them from the data and the weights.", type(model).__name__)
    return seen


def _fingerprint(x: Any) -> Tensor:
    """The same for a tensor and any rearrangement of it."""
    values = exact(x).float()
    return (
        torch.stack([*values.aminmax(), values.new_tensor(values.numel())]) if values.numel() else values.new_zeros(3)
    )


def _by_input(noise: Noise, pair: Pair, factors: Tensor) -> Tensor:
    return noise(factors[pair.channels])


def _noises(pair: Pair, seen: _Seen) -> Iterator[Noise]:
    """Each as a share of the variance of a sink's output."""
    variance = seen.variance + _VARIANCE_FLOOR * seen.variance.median()
    gain = torch.zeros_like(variance)  # how much of each input's noise reaches the outputs
    for sink in pair.sinks:
        weight, quantizer = sink.weight.float(), sink.weight_quant
        columns = weight.square().sum(0)
        total = (columns * variance).sum().clamp(min=_TINY)
        gain += columns / total
        if isinstance(quantizer, RuleQuantizer):
            rows = weight[:: max(weight.numel() // (_WIDE_WEIGHTS if is_wide(quantizer) else _WEIGHTS), 1)]
            power = variance * len(weight) / total
            yield functools.partial(_of_rows, quantizer.current_form, rows, power, 1)
    for form in dict.fromkeys(each.current_form for each in seen.quantizers):
        if form.dynamic is not None:
            yield functools.partial(_of_rows, form, torch.cat(seen.tokens), gain, -1)
        elif form.channels is None:
            yield functools.partial(_of_range, seen.peaks(form.symmetric) / half_range(form), gain)


def _of_range(steps: Tensor, gain: Tensor, factors: Tensor) -> Tensor:
    """`steps` holds the step that each input would need on its own, for each side of zero."""
    return _peak(steps / factors).mean().square() * (gain * factors.square()).sum()


def _of_rows(form: Format, rows: Tensor, weights: Tensor, sign: int, factors: Tensor) -> Tensor:
    """The mean over `rows`, which `factors ** sign` multiply. `weights` say how much each column's noise counts."""
    factors = factors if sign > 0 else 1 / factors
    scaled, weights = rows.abs() * factors, weights / factors.square()
    if form.minifloat is not None:  # its steps follow each value, so no factor changes this noise
        return (scaled.square() @ weights).mean() / 4.0**form.minifloat.mantissa_bits
    if form.channels is None and form.dynamic is None:
        return (_peak(scaled.flatten()) / half_range(form)).square() * weights.sum()
    size = (form.blocks and form.blocks.size) or len(factors)
    scaled, weights = (F.pad(x, (0, -len(factors) % size)).unflatten(-1, (-1, size)) for x in (scaled, weights))
    return ((_peak(scaled) / half_range(form)).square() @ weights.sum(1)).mean()


def _peak(x: Tensor) -> Tensor:
    """The largest value along the last dimension, with a gradient that its runners-up share."""
    smooth = largest(x)
    return smooth * (x.detach().amax(-1).clamp(min=0) / smooth.detach())
