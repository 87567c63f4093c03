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
    by_output, (low, high) = layer.weight_by_output(weight), ranges(layer, weight)
    rows, places = quantizer.form.rows(by_output), _places(layer)
    ends = [rows.abs().argmax(1)] if quantizer.form.symmetric else [rows.argmin(1), rows.argmax(1)]
    is_extreme = torch.zeros(weight.numel(), dtype=torch.bool, device=weight.device)
    is_extreme[places.gather(1, torch.stack(ends, 1))] = True
    is_extreme = layer.weight_as_stored(is_extreme.view(by_output.shape))
    low, high = torch.where(is_extreme, weight, low), torch.where(is_extreme, weight, high)
    if pair_limit(layer) is None:
        return low, high
    grouped = by_group(layer, weight)
    largest_pair = pair_sums(by_output).argmax(1).view(*grouped.shape[:2], 1)
    is_pinned = as_weight(layer, torch.arange(grouped.shape[2], device=weight.device) // 2 == largest_pair)
    return torch.where(is_pinned, weight, low), torch.where(is_pinned, weight, high)


def ranges(layer: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """For each weight, the extremes of those that share its scale. In a symmetric format, they mirror each other."""
    form = layer.weight_quant.form
    low, high = form.rows(layer.weight_by_output(weight)).aminmax(dim=1)
    if form.symmetric:
        low, high = torch.minimum(low, -high), torch.maximum(-low, high)
    return spread(layer, low), spread(layer, high)


def spread(layer: Any, each: Tensor) -> Tensor:
    """From a value for each scale to one for each weight."""
    form, by_output = layer.weight_quant.form, layer.weight_by_output(layer.weight)
    each = each.reshape(form.scale_shape(by_output, layer.weight_quant))
    each = each if form.blocks is None else form.blocks.spread(each, by_output.shape)
    return layer.weight_as_stored(each.expand(by_output.shape))  # type: ignore[no-any-return]


def _places(layer: Any) -> Tensor:
    """For each scale, the indices of its weights."""
    shape = layer.weight_by_output(layer.weight).shape
    return layer.weight_quant.form.rows(torch.arange(shape.numel(), device=layer.weight.device).view(shape))  # type: ignore[no-any-return]
