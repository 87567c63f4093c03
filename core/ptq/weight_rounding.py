"""GPTQ (Frantar et al., 2022): rounds a layer's weights so that its output stays close to the float model's.

The inputs are taken one at a time, and the weights of those that are left make up for each one's rounding. It is
written here with one Cholesky factor of the Hessian, and no inverse. Coordinate descent then refines the result.
"""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from core.nn.weighted import WeightedLayer
from core.ptq.damping import damped
from core.ptq.limits import Pairs, Sums, bounds, pair_limit
from core.ptq.moments import Moments, as_weight, by_group
from core.quant.accumulators import accumulator_bits_of
from core.quant.quantizers import TrackingQuantizer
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
_LIMITED_FACTORS = (0.8, 1.2, 1.5)  # under `accumulator_bits`, always: a coarser step leaves room for more inputs
_CELL = 0.49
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
        is_limited = quantizer.form.accumulator_bits is not None
        if is_limited:  # from the scale at which the nearest codes fit
            quantizer.start_from(self._layer._weight(self._input_grid).scale.flatten(), quantizer.scale)  # type: ignore[union-attr]
        elif not (self._is_small and self._is_well_sampled) or quantizer.form.blocks is not None:
            return
        start, costs = quantizer.scale.clone(), []
        factors = start.new_tensor(
            [1.0, *((0.5, 2.0) if quantizer.form.power_of_two else _LIMITED_FACTORS if is_limited else _FACTORS)]
        )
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
        if accumulator_bits_of(self._layer.weight_quant) is not None and grid.rounding not in _INSIDE:
            # Spread over their cells, so that the scale need only widen a little if the room shrinks later.
            weight = weight + _CELL * grid.scale * ((self._restored(self._target) - weight) / grid.scale).tanh()
        if grid.is_uniform and grid.rounding in _INSIDE:
            weight = weight + _INSIDE[grid.rounding](weight) * grid.scale
        return weight.clamp(low, high)

    def _rounder(self) -> tuple[Rounder, Grid, Tensor, Tensor]:
        layer, bits = self._layer, accumulator_bits_of(self._layer.weight_quant)
        if bits is not None and isinstance(layer.weight_quant, TrackingQuantizer) and layer.weight_quant.has_scale:
            grid = layer._stored(layer.weight_quant(layer.weight_by_output(layer.weight))).grid  # type: ignore[union-attr]
        else:
            grid = layer.quant_weight(self._input_grid).grid
        grid = attrs.evolve(grid, block=None, overflow="saturate")
        low, high = bounds(layer, self.original)
        scale, lowest, highest = map(self._arranged, (grid.scale, snap(low, grid), snap(high, grid)))
        zero_points = None if grid.zero_point is None else self._arranged(grid.zero_point)
        limits: list[Pairs | Sums] = [Pairs(self._order, lowest, highest, n)] if (n := pair_limit(layer)) else []
        limits += [] if bits is None or self._input_grid is None else [Sums(layer, bits, scale, self._input_grid)]

        def rounded(x: Tensor, index: int) -> Tensor:
            step = scale[:, index]
            if grid.is_uniform:  # the nearest step, whatever the grid's own rounding
                x = (x / step).round_().mul_(step)
            else:
                zero_point = None if zero_points is None else zero_points[:, index]
                x = attrs.evolve(grid, scale=step, zero_point=zero_point).steps(x) * step
            for limit in limits:
                x = limit.limited(x, step, index)
            x = x.clamp_min_(lowest[:, index]).clamp_max_(highest[:, index])
            for limit in limits:
                limit.note(x, step, index)
            return x

        return rounded, grid, low, high

    def _arranged(self, like_weight: Tensor) -> Tensor:
        return _sorted(by_group(self._layer, like_weight).mT, self._order)

    def _restored(self, arranged: Tensor) -> Tensor:
        return as_weight(self._layer, _sorted(arranged, self._order.argsort()).mT)


def _sorted(x: Tensor, order: Tensor) -> Tensor:
    """Each group's rows in its own order."""
    starts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).contiguous().index_select(0, (order + starts).flatten()).view(x.shape)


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
