"""Keeps all positions legal, whatever training and calibration make of each scale. Pickled models name these classes.

No scale is overwritten. At each call, a quantizer's step is derived from the steps that all would choose, so a
checkpoint holds nothing extra, and a limit stops binding as soon as its cause is gone. A conflict is settled by making
the finer step coarser, which clips nothing. Here a step is `2**exponent`, and an unknown exponent is minus infinity.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from core.backend import Site
from core.quant import Quantizer, current_scales
from core_plugin_pyxir.limits import AGREED_ADD_SPREAD, MAX_ADD_SHIFT, MAX_SHIFT
from core_plugin_pyxir.sites import CATS, MATRICES, SUMS, fused_after, keeps_position, origin

_MAX_EXPONENT = 120  # within float32


class Steps:
    """The activations' steps.

    Args:
        quantizers: Those of the activations and the weights. The other arguments count in this list.
        slack: For each pair, by how many octaves the first may be finer than the second.
        products: The input, the weight and the result of each call of a layer with weights.
    """

    def __init__(self, quantizers: list[Quantizer], slack: Tensor, products: list[tuple[int, int, int]]) -> None:
        self.quantizers, self.slack = quantizers, slack
        self.products = torch.tensor(products, dtype=torch.int64).view(-1, 3).T

    def exponents(self, device: torch.device) -> Tensor:
        scales, is_idle = current_scales(self.quantizers, device)
        own = scales.log2().round()
        slack, (inputs, weights, results) = self.slack.to(device), self.products.to(device)
        # Any step suits a tensor of zeros, so it is no coarser than those that it is closely tied to.
        peers = own.where(~is_idle & (slack <= AGREED_ADD_SPREAD), -torch.inf).amax(1)
        own = torch.where(is_idle & peers.isfinite(), own.minimum(peers), own)
        accumulators = (own - slack).amax(1)[inputs] + own[weights]  # a finer step than these would hold nothing more
        wanted = own.scatter_reduce(0, results, accumulators, "amax")
        return torch.where(own.isfinite(), (wanted - slack).amax(1), own)


class ActivationStep:
    def __init__(self, steps: Steps, index: int) -> None:
        self.steps, self.index = steps, index

    def __call__(self, scale: Tensor) -> Tensor:
        exponent = self.steps.exponents(scale.device)[self.index]
        return _within(scale, exponent, exponent)


class WeightStep:
    """Keeps the shift from the accumulator to the result in range, at each call of the layers that share the weight.

    Attributes:
        last: The exponents and the weight's own at its last call, for the bias that a layer quantizes next.
    """

    def __init__(self, steps: Steps, calls: list[tuple[int, int]]) -> None:
        self.steps, self.calls = steps, calls
        self.last: tuple[Tensor, Tensor] | None = None

    def __call__(self, scale: Tensor) -> Tensor:
        exponents = self.steps.exponents(scale.device)
        if self.calls:
            gaps = torch.stack([exponents[result] - exponents[source] for source, result in self.calls])
            scale = _within(scale, gaps - MAX_SHIFT, gaps)
        self.last = exponents, scale.detach().amax().log2().round()
        return scale


class BiasStep:
    """Keeps the shift from the bias to the accumulator in range. A bias that this clips saturates the result anyway."""

    def __init__(self, weight: WeightStep, sources: list[int]) -> None:
        self.weight, self.sources = weight, sources

    def __call__(self, scale: Tensor) -> Tensor:
        if self.weight.last is None:
            return scale
        exponents, weight = self.weight.last
        accumulators = (exponents[self.sources] + weight).to(scale.device)
        return _within(scale, accumulators, accumulators + MAX_SHIFT)


def _within(scale: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
    """Within each pair of exponents that is known."""
    known = lows.isfinite()
    return scale.clamp(_step(lows.where(known, -torch.inf).amax()), _step(highs.where(known, torch.inf).amin()))


def _step(exponent: Tensor) -> Tensor:
    return exponent.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp2()


def constraints_for(sites: Sequence[Site]) -> dict[Quantizer, Callable[[Tensor], Tensor]]:
    """A `Fixed` scale stays as it is, and the others give way."""
    activations = list(dict.fromkeys(quantizer_at(site) for site in sites if site.quantizes))
    calls = list(_matrix_calls(sites))
    quantizers = list(dict.fromkeys([*activations, *[layer.weight_quant for layer, _, _ in calls]]))
    index = {quantizer: number for number, quantizer in enumerate(quantizers)}
    slack = torch.full((len(index),) * 2, torch.inf).fill_diagonal_(0)
    for _, a, b, octaves in ties(sites):
        for one, other in ((a, b), (b, a)):
            if one.widens:
                slack[index[one], index[other]].clamp_(max=octaves)
    for middle in range(len(activations)):  # a limit on one step carries over to those that are tied to it
        slack = torch.minimum(slack, slack[:, middle, None] + slack[middle])
    rounded = [(layer.weight_quant, source, result) for layer, source, result in calls if result is not None]
    products = [(index[source], index[weight], index[result]) for weight, source, result in rounded if result.widens]
    steps = Steps(quantizers, slack, products)
    found: dict[Quantizer, Any] = {each: ActivationStep(steps, index[each]) for each in activations if each.widens}
    ends: dict[Quantizer, list[tuple[int, int]]] = defaultdict(list)
    for weight, source, result in rounded:
        ends[weight] += [(index[source], index[result])] * weight.widens
    for layer, source, _ in calls:
        weight_step = found.setdefault(layer.weight_quant, WeightStep(steps, ends[layer.weight_quant]))
        if layer.bias_quant is not None and layer.bias_quant.widens:
            found.setdefault(layer.bias_quant, BiasStep(weight_step, [])).sources.append(index[source])
    return found


def quantizer_at(site: Any) -> Quantizer:
    quantizer: Quantizer = site.layer.act_quant
    return quantizer


def ties(sites: Sequence[Site]) -> Iterator[tuple[Site, Quantizer, Quantizer, int]]:
    """Each site that ties two quantizers, with these, and how many octaves apart their steps may be."""
    for site in sites:
        sources = [quantizer_at(found) for found in map(origin, site.producers) if found is not None]
        if site.quantizes and keeps_position(site):  # no node could convert between two positions
            yield from ((site, quantizer_at(site), source, 0) for source in sources)
        elif site.is_a(*CATS, *SUMS):
            spread = 0 if site.is_a(*CATS) else AGREED_ADD_SPREAD
            yield from ((site, a, b, spread) for a, b in itertools.pairwise(sources))
            for result in fused_after(site)[-1:] if spread else ():
                yield from ((site, quantizer_at(result), source, MAX_ADD_SHIFT) for source in sources)


def _matrix_calls(sites: Sequence[Site]) -> Iterator[tuple[Any, Quantizer, Quantizer | None]]:
    """Each call's layer, and the quantizers of its input and its result."""
    for site in sites:
        layer: Any = site.layer
        if site.is_a(*MATRICES) and layer.weight_quant is not None and (source := origin(site.producers[0])):
            chain = fused_after(site)
            yield layer, quantizer_at(source), quantizer_at(chain[-1]) if chain else None
