"""GPTQ (Frantar et al., 2022): rounds a layer's weights so that its output stays close to the float model's.

The inputs are taken one at a time, and the weights of those that are left make up for each one's rounding. It is
written here with one Cholesky factor of the Hessian, and no inverse. Coordinate descent then refines the result.
"""

from collections.abc import Callable

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.nn.weighted import WeightedLayer
from core.ptq.damping import damped
from core.ptq.moments import Moments, as_weight, by_group
from core.quant import AbsMax, MinMax
from core.quant.pairs import pair_sums
from core.quant.quantizers import FollowingQuantizer, TrackingQuantizer
from core.quant.snapshot import Snapshot
from core.tensor import Grid
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact

# Rounds the weights of one input, as (groups, outputs). It is told the input's place in the order.
Rounder = Callable[[Tensor, int], Tensor]

_BLOCK = 128
# A layer that takes at most this many products for a pass gets more passes, and tries these multiples of its scale.
_SMALL_LAYER = 1 << 28
_WELL_SAMPLED = 8  # patches for each input, below which the costs of two scales cannot be told apart
_FACTORS = (0.85, 1.15)
# Where to leave a float weight, in steps from its grid point, so that noise cannot change its code.
_INSIDE = {"floor": lambda x: 0.25, "ceil": lambda x: -0.25, "to_zero": lambda x: 0.25 * x.sign()}


def choose_weights(layer: WeightedLayer, moments: Moments, input_grid: Grid | None, refits: bool) -> None:
    """Changes the weight in place, unless that would raise the error. With `refits`, a learned scale may change too."""
    quantizer = layer.weight_quant
    assert quantizer is not None
    problem, snapshot = _Problem(layer, moments, input_grid), Snapshot(quantizer.modules())
    before = problem.current_cost()
    if refits and isinstance(quantizer, TrackingQuantizer):
        problem.search_scale(quantizer)
    layer.weight.copy_(problem.solve())
    if not problem.current_cost() <= before:  # a scale that follows the weights can move too far
        layer.weight.copy_(problem.original)
        snapshot.restore()


class _Problem:
    """Weights are held as (groups, inputs, outputs), with the inputs that vary most at the end.

    The cost of `w` is `(w - target)' matrix (w - target)`: the squared error of the output, plus a pull toward the
    float weights. `target` also makes up for the error that the layer's input already has.
    """

    def __init__(self, layer: WeightedLayer, moments: Moments, input_grid: Grid | None) -> None:
        self._layer, self._input_grid = layer, input_grid
        matrix = damped(moments.gram, moments.count, taps=layer.weight.shape[2:].numel())
        self._order = matrix.diagonal(dim1=1, dim2=2).argsort(stable=True)
        self._matrix = _sorted(_sorted(matrix, self._order).mT, self._order)
        self._factor = factorized(self._matrix)
        self.original = as_weight(layer, moments.weight)
        correction = torch.cholesky_solve(_sorted(moments.cross.mT, self._order), self._factor, upper=True)
        self._target = self._arranged(self.original) + correction
        self._is_small = self._target.numel() * self._target.shape[1] <= _SMALL_LAYER
        self._is_well_sampled = moments.count >= _WELL_SAMPLED * self._target.shape[1]

    def current_cost(self) -> Tensor:
        weight = exact(self._layer.quant_weight(self._input_grid))
        return cost(self._arranged(weight), self._target, self._matrix).sum()

    def search_scale(self, quantizer: TrackingQuantizer) -> None:
        # A large weight counts for more than its input's variance says: where the output is large, so is that input.
        variance = self._matrix.diagonal(dim1=1, dim2=2)[..., None]
        shares = variance * self._target.square()
        importance = variance * (1 + (shares / shares.mean(1, keepdim=True)).nan_to_num(0.0))
        importance = importance / importance.mean((1, 2), keepdim=True)
        both = map(self._restored, (self._target, importance.expand_as(self._target)))
        rows, counts = (quantizer.form.rows(self._layer.weight_by_output(x)) for x in both)
        quantizer.start_from(*quantizer.fit_to_rows(rows, counts if quantizer.seeks_least_error else None))
        if not (self._is_small and self._is_well_sampled):
            return
        start, costs = quantizer.scale.clone(), []
        factors = start.new_tensor([1.0, *((0.5, 2.0) if quantizer.form.power_of_two else _FACTORS)])
        for factor in factors:
            quantizer.scale.copy_(start * factor)
            result = nearest_in_turn(self._target, self._factor, self._rounder()[0])
            costs.append(cost(result, self._target, self._matrix).view(len(start), -1).sum(1))
        quantizer.scale.copy_(start * factors[torch.stack(costs).argmin(0)])

    def solve(self) -> Tensor:
        """Float weights that the quantizer rounds to the best codes found."""
        rounded, grid, low, high = self._rounder()
        result = nearest_in_turn(self._target, self._factor, rounded)
        for _ in range(3 if self._is_small else 1):
            refine(result, self._target, self._matrix, rounded)
        weight = self._restored(result)
        if grid.is_uniform and grid.rounding in _INSIDE:
            weight = weight + _INSIDE[grid.rounding](weight) * grid.scale
        return weight.clamp(low, high)

    def _rounder(self) -> tuple[Rounder, Grid, Tensor, Tensor]:
        grid = self._layer.quant_weight(self._input_grid).grid
        low, high = _bounds(self._layer, self.original)
        scale, lowest, highest = map(self._arranged, (grid.scale, snap(low, grid), snap(high, grid)))
        zero_points = None if grid.zero_point is None else self._arranged(grid.zero_point)
        pairs = _Pairs(self._order, lowest, highest, limit) if (limit := _pair_limit(self._layer)) else None

        def rounded(x: Tensor, index: int) -> Tensor:
            step = scale[:, index]
            if grid.is_uniform:  # the nearest step, whatever the grid's own rounding
                x = (x / step).round_().mul_(step)
            else:
                zero_point = None if zero_points is None else zero_points[:, index]
                x = attrs.evolve(grid, scale=step, zero_point=zero_point).steps(x) * step
            x = x if pairs is None else pairs.limited(x, step, index)
            x = x.clamp_min_(lowest[:, index]).clamp_max_(highest[:, index])
            return x if pairs is None else pairs.noted(x, index)

        return rounded, grid, low, high

    def _arranged(self, like_weight: Tensor) -> Tensor:
        return _sorted(by_group(self._layer, like_weight).mT, self._order)

    def _restored(self, arranged: Tensor) -> Tensor:
        return as_weight(self._layer, _sorted(arranged, self._order.argsort()).mT)


class _Pairs:
    """Keeps each weight within what its neighbour leaves of a `pair_limit`, less one step, so that the scale stays."""

    def __init__(self, order: Tensor, lowest: Tensor, highest: Tensor, limit: int) -> None:
        count = order.shape[1]
        places = F.pad(order.argsort(), (0, 1), value=count)  # the last of an odd number has a zero beside it
        self._partners, self._groups = places.gather(1, order ^ 1), torch.arange(len(order), device=order.device)
        self._values, self._limit = F.pad(torch.where(lowest == highest, lowest, 0.0), (0, 0, 0, 1)), limit - 1

    def limited(self, x: Tensor, step: Tensor, index: int) -> Tensor:
        other = self._values[self._groups, self._partners[:, index]]
        return x.clamp(-self._limit * step - other, self._limit * step - other)

    def noted(self, x: Tensor, index: int) -> Tensor:
        self._values[:, index] = x
        return x


def _pair_limit(layer: WeightedLayer) -> int | None:
    return layer.weight_quant.form.pair_limit if isinstance(layer.weight_quant, FollowingQuantizer) else None


def _sorted(x: Tensor, order: Tensor) -> Tensor:
    """Each group's rows in its own order."""
    starts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).contiguous().index_select(0, (order + starts).flatten()).view(x.shape)


def _bounds(layer: WeightedLayer, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The range of each float weight. A scale that follows the extremes stays if they do."""
    quantizer = layer.weight_quant
    if not isinstance(quantizer, FollowingQuantizer) or not isinstance(quantizer.rule, AbsMax | MinMax):
        return torch.full_like(weight, -torch.inf), torch.full_like(weight, torch.inf)
    by_output = layer.weight_by_output(weight)
    rows = quantizer.form.rows(by_output)
    smallest, largest = rows.min(1, keepdim=True), rows.max(1, keepdim=True)
    if quantizer.form.symmetric:
        largest = rows.abs().max(1, keepdim=True)
        low, high, extremes = -largest.values, largest.values, largest.indices
    else:
        low, high, extremes = smallest.values, largest.values, torch.cat([smallest.indices, largest.indices], 1)
    low, high = (bound.expand_as(rows).scatter(1, extremes, rows.gather(1, extremes)) for bound in (low, high))
    low, high = (layer.weight_as_stored(bound.reshape(by_output.shape)) for bound in (low, high))
    if _pair_limit(layer) is None:
        return low, high
    grouped = by_group(layer, weight)
    largest_pair = pair_sums(by_output).argmax(1).view(*grouped.shape[:2], 1)
    is_pinned = as_weight(layer, torch.arange(grouped.shape[2], device=weight.device) // 2 == largest_pair)
    return torch.where(is_pinned, weight, low), torch.where(is_pinned, weight, high)


def factorized(matrix: Tensor) -> Tensor:
    """The upper Cholesky factor. Where rounding has left a finite `matrix` short of definite, its diagonal grows."""
    for growth in (0.01, 0.1, 1.0, 10.0):
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if not failed.any():
            return factor
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += growth * diagonal.abs().mean(1, keepdim=True)
    return matrix.diagonal(dim1=1, dim2=2).abs().sqrt().diag_embed()


def nearest_in_turn(target: Tensor, factor: Tensor, rounded: Rounder) -> Tensor:
    """From the last input to the first. `target` is (groups, inputs, outputs); `factor` is upper triangular."""
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[..., None]
    result, errors = torch.empty_like(target), torch.zeros_like(target)
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        end = min(start + _BLOCK, target.shape[1])
        wanted = torch.baddbmm(target[:, start:end], feedback[:, start:end, end:], errors[:, end:])
        for index in reversed(range(start, end)):
            within = feedback[:, index : index + 1, index + 1 : end] @ errors[:, index + 1 : end]
            result[:, index] = value = rounded(wanted[:, index - start] + within[:, 0], index)
            errors[:, index] = target[:, index] - value
    return result


def refine(result: Tensor, target: Tensor, matrix: Tensor, rounded: Rounder) -> None:
    """One round of coordinate descent, in place: each input's weights move to their best points, given all others."""
    pull = matrix / matrix.diagonal(dim1=1, dim2=2)[..., None]
    for start in reversed(range(0, target.shape[1], _BLOCK)):
        end = min(start + _BLOCK, target.shape[1])
        wanted = torch.baddbmm(result[:, start:end], pull[:, start:end], target - result)
        moves = torch.zeros_like(wanted)
        for index in reversed(range(start, end)):
            within = pull[:, index : index + 1, start:end] @ moves
            value = rounded(wanted[:, index - start] - within[:, 0], index)
            moves[:, index - start] = value - result[:, index]
            result[:, index] = value


def cost(result: Tensor, target: Tensor, matrix: Tensor) -> Tensor:
    """For each output, as (groups, outputs)."""
    error = result - target
    return (error * (matrix @ error)).sum(1)
