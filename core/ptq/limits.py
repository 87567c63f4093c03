"""What keeps GPTQ's weights within the limits of their format, so that their scale stays as it is.

Weights come as (groups, outputs), for one input at a time, which is named by its place in GPTQ's order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from core.nn.weighted import WeightedLayer
from core.ptq.moments import as_weight, by_group
from core.quant.accumulators import input_range, room
from core.quant.pairs import pair_sums
from core.quant.quantizers import EXTREME_RULES, BiasQuantizer, FollowingQuantizer
from core.tensor import Grid


class Pairs:
    """Keeps each weight within what its neighbour leaves of a `pair_limit`, less one step."""

    def __init__(self, order: Tensor, lowest: Tensor, highest: Tensor, limit: int) -> None:
        count = order.shape[1]
        places = F.pad(order.argsort(), (0, 1), value=count)  # the last of an odd number has a zero beside it
        self._partners, self._groups = places.gather(1, order ^ 1), torch.arange(len(order), device=order.device)
        self._values, self._limit = F.pad(torch.where(lowest == highest, lowest, 0.0), (0, 0, 0, 1)), limit - 1

    def limited(self, x: Tensor, step: Tensor, index: int) -> Tensor:
        other = self._values[self._groups, self._partners[:, index]]
        return x.clamp(-self._limit * step - other, self._limit * step - other)

    def note(self, x: Tensor, step: Tensor, index: int) -> None:
        self._values[:, index] = x


class Sums:
    """Keeps each weight within what the others leave of an accumulator. `steps` is (groups, inputs, outputs)."""

    def __init__(self, layer: Any, bits: int, steps: Tensor, input_grid: Grid) -> None:
        self._low, self._high = map(float, input_range(input_grid))
        self._codes, bias = torch.zeros_like(steps), torch.zeros_like(steps[:, 0])
        if layer.bias is not None and isinstance(layer.bias_quant, BiasQuantizer):
            bias = layer.bias.view_as(bias) / (input_grid.scale.reshape(()) * steps[:, 0])
        self._above, self._below = room(bits, bias.sign() * bias.abs().ceil())

    def limited(self, x: Tensor, step: Tensor, index: int) -> Tensor:
        self._spend(self._codes[:, index], -1)
        above, below = self._above.clamp(min=0) + 0.5, self._below.clamp(min=0) + 0.5  # so that none is 0 / 0
        most = torch.minimum(above / self._high, below / abs(self._low)).floor()
        least = torch.minimum(below / self._high, above / abs(self._low)).floor()
        return x.clamp(-least * step, most * step)

    def note(self, x: Tensor, step: Tensor, index: int) -> None:
        self._codes[:, index] = (x / step).round()
        self._spend(self._codes[:, index], 1)

    def _spend(self, codes: Tensor, sign: int) -> None:
        ends = codes * self._low, codes * self._high
        self._above, self._below = self._above - sign * torch.maximum(*ends), self._below + sign * torch.minimum(*ends)


def pair_limit(layer: WeightedLayer) -> int | None:
    return layer.weight_quant.form.pair_limit if isinstance(layer.weight_quant, FollowingQuantizer) else None


def bounds(layer: WeightedLayer, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The range of each float weight. A scale that follows the extremes stays if they do."""
    quantizer = layer.weight_quant
    if not isinstance(quantizer, FollowingQuantizer) or not isinstance(quantizer.rule, EXTREME_RULES):
        return torch.full_like(weight, -torch.inf), torch.full_like(weight, torch.inf)
    by_output = layer.weight_by_output(weight)
    rows = quantizer.form.rows(by_output)
    places = quantizer.form.rows(torch.arange(weight.numel(), device=weight.device).view(by_output.shape))
    smallest, largest = rows.min(1, keepdim=True), rows.max(1, keepdim=True)
    if quantizer.form.symmetric:
        largest = rows.abs().max(1, keepdim=True)
        low, high, extremes = -largest.values, largest.values, largest.indices
    else:
        low, high, extremes = smallest.values, largest.values, torch.cat([smallest.indices, largest.indices], 1)

    def spread(bound: Tensor) -> Tensor:
        flat = weight.new_empty(weight.numel())
        flat[places], flat[places.gather(1, extremes)] = bound.expand_as(rows), rows.gather(1, extremes)
        return layer.weight_as_stored(flat.view(by_output.shape))

    low, high = spread(low), spread(high)
    if pair_limit(layer) is None:
        return low, high
    grouped = by_group(layer, weight)
    largest_pair = pair_sums(by_output).argmax(1).view(*grouped.shape[:2], 1)
    is_pinned = as_weight(layer, torch.arange(grouped.shape[2], device=weight.device) // 2 == largest_pair)
    return torch.where(is_pinned, weight, low), torch.where(is_pinned, weight, high)
