"""GPTQ (Frantar et al., 2022): rounds a layer's weights so that its output stays close to the float model's.

The inputs are taken one at a time, and the weights of those that are left make up for each one's rounding. It is
written here with one Cholesky factor of the Hessian, and no inverse. Coordinate descent then refines the result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from core.nn.weighted import WeightedLayer
from core.ptq.damping import damped
from core.ptq.limits import Pairs, Sums, bounds, pair_limit, ranges, spread
from core.ptq.moments import Moments, as_weight, by_group, share_that_holds
from core.quant import MSE, AbsMax, MinMax
from core.quant.accumulators import accumulator_bits_of
from core.quant.quantizers import FollowingQuantizer, RuleQuantizer, TrackingQuantizer
from core.quant.snapshot import Snapshot
from core.tensor import Grid
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact

# Rounds the weights of one input, as (groups, outputs). It is told the input's place in the order.
Rounder = Callable[[Tensor, int], Tensor]

_BLOCK = 64
# A layer that takes at most this many products for a pass gets more passes, and tries these multiples of its scale.
_SMALL_LAYER = 1 << 28
_WELL_SAMPLED = 8  # patches for each input, below which the costs of two scales cannot be told apart
_FACTORS = (1.0, 0.85, 1.15)
_THOROUGH_FACTORS, _THOROUGH_ROUNDS = (1.0, 0.7, 0.8, 0.9, 1.12), 3
_LIMITED_FACTORS = (1.0, 0.8, 1.2, 1.5)  # under `accumulator_bits`, always: a coarser step leaves room for more inputs
_CELL = 0.49
_WIDE_BITS = 7
_DAMPINGS, _SURPRISE, _PROBES = (0.05, 0.2, 0.6, 2.0), 1.3, 256
# Where to leave a float weight, in steps from its grid point, so that noise cannot change its code.
_INSIDE = {"floor": lambda x: 0.25, "ceil": lambda x: -0.25, "to_zero": lambda x: 0.25 * x.sign()}


def choose_weights(
    layer: WeightedLayer, moments: Moments, input_grid: Grid | None, refits: bool, thorough: bool = False
) -> None:
    """Changes the weight in place, unless that would raise the error. With `refits`, its scale may change too."""
    quantizer = layer.weight_quant
    assert quantizer is not None
    problem, snapshot = _Problem(layer, moments, input_grid, thorough), Snapshot(quantizer.modules())
    before = problem.current_cost()
    if refits and isinstance(quantizer, TrackingQuantizer):
        problem.search_scale(quantizer)
    elif refits and thorough and can_clip(quantizer):
        problem.search_clipping(quantizer)
    layer.weight.copy_(problem.solve())
    if not problem.current_cost() <= before:  # a scale that follows the weights can move too far
        layer.weight.copy_(problem.original)
        snapshot.restore()


def is_wide(quantizer: Any) -> bool:
    """Whether its steps are so fine that clipping and further search gain next to nothing."""
    form = quantizer.current_form if isinstance(quantizer, RuleQuantizer) else None
    return form is not None and form.bits >= _WIDE_BITS and form.minifloat is None and form.accumulator_bits is None


def can_clip(quantizer: Any) -> bool:
    """Whether it has few bits, and a scale that is in proportion to its weight's extremes."""
    follows = isinstance(quantizer, FollowingQuantizer) and isinstance(quantizer.rule, AbsMax | MinMax)
    return follows and not is_wide(quantizer) and not (quantizer.form.power_of_two or quantizer.form.pair_limit)


class _Problem:
    """Weights are held as (groups, inputs, outputs), with the inputs that vary most at the end.

    The cost of `w` is `(w - target)' matrix (w - target)`: the squared error of the output, plus a pull toward the
    float weights. `target` also makes up for the error that the layer's input already has, as far as that holds on
    held-out samples. A regression on few samples explains their errors, and adds as much again to those of others.
    """

    def __init__(self, layer: WeightedLayer, moments: Moments, input_grid: Grid | None, thorough: bool) -> None:
        self._layer, self._input_grid, self._thorough = layer, input_grid, thorough
        matrix = damped(moments.gram, moments.count - moments.repeats * 2 // 3, taps=layer.weight.shape[2:].numel())
        self._order = matrix.diagonal(dim1=1, dim2=2).argsort(stable=True)
        self._matrix = _sorted(_sorted(matrix, self._order).mT, self._order)
        self._factor = factorized(self._matrix)
        self.original = self._clipped = as_weight(layer, moments.weight)
        self._target = self._arranged(self.original)
        if moments.held_out is not None:
            patches, miss = _sorted(moments.held_out[0].mT, self._order).mT, moments.held_out[1]
            self._damp_to_suit(patches)
            correction = torch.cholesky_solve(_sorted(moments.cross.mT, self._order), self._factor, upper=True)
            self._target = self._target + correction * share_that_holds(patches @ correction, miss)
        self._is_small = self._target.numel() * self._target.shape[1] <= _SMALL_LAYER
        self._is_well_sampled = moments.count >= _WELL_SAMPLED * self._target.shape[1]

    def _damp_to_suit(self, patches: Tensor) -> None:
        """More, for as long as that lowers the noise that GPTQ would leave on these held-out patches.

        GPTQ moves noise to the directions in which its sample hardly varies. Patches of one sentence or image are
        alike, so their count does not tell how many such directions there are only by chance.
        """
        patches = patches[:, :: max(patches.shape[1] // _PROBES, 1)]

        def noise(factor: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(factor, patches, upper=True, left=False).square().mean(1)  # type: ignore[no-any-return]

        def total(noises: Tensor, factor: Tensor) -> Tensor:
            return (noises * factor.diagonal(dim1=1, dim2=2).square()).sum()

        noises = noise(self._factor)
        least, variance = total(noises, self._factor), self._matrix.diagonal(dim1=1, dim2=2)
        step = variance.lerp(variance.mean(1, keepdim=True), 0.5)
        for share in _DAMPINGS if noises.mean() > _SURPRISE else ():  # on its own sample, the mean is below 1
            matrix = self._matrix + (share * step).diag_embed()
            factor = factorized(matrix)
            if not (found := total(noise(factor), factor)) < least:
                break
            self._matrix, self._factor, least = matrix, factor, found

    def current_cost(self) -> Tensor:
        weight = exact(self._layer.quant_weight(self._input_grid))
        return cost(self._arranged(weight), self._target, self._matrix).sum()

    def search_scale(self, quantizer: TrackingQuantizer) -> None:
        form = quantizer.form
        quantizer.start_from(*quantizer.fit_to_rows(*self._weighed_rows(quantizer, quantizer.seeks_least_error)))
        is_limited = form.accumulator_bits is not None
        if is_limited:  # from the scale at which the nearest codes fit
            quantizer.start_from(self._layer._weight(self._input_grid).scale.flatten(), quantizer.scale)  # type: ignore[union-attr]
        elif not self._thorough and (not (self._is_small and self._is_well_sampled) or form.blocks is not None):
            return
        factors = _LIMITED_FACTORS if is_limited else _THOROUGH_FACTORS if self._thorough else _FACTORS
        start = quantizer.scale.clone()
        self._search(
            lambda x: quantizer.scale.copy_(start * x), (1.0, 0.5, 2.0) if form.power_of_two else factors, start
        )
        if self._thorough and (zero_point := quantizer.zero_point) is not None and form.blocks is None:
            first = zero_point.clone()
            self._search(lambda x: zero_point.copy_(first + x), (0.0, -1.0, 1.0), first)

    def search_clipping(self, quantizer: Any) -> None:
        """The scale follows the extremes, so those are cut."""
        layer, (low, high) = self._layer, ranges(self._layer, self.original)
        rows, counts = self._weighed_rows(quantizer, True)
        start = quantizer.fit_to_rows(rows, counts, MSE())[0] / quantizer.fit_to_rows(rows)[0]
        start = start.nan_to_num(1.0, 1.0).clamp(max=1)

        def clip(factor: Tensor) -> None:
            share = spread(layer, (start * factor).clamp(max=1))
            self._clipped = self.original.clamp(low * share, high * share)
            layer.weight.copy_(self._clipped)

        self._search(clip, _THOROUGH_FACTORS, start)

    def _weighed_rows(self, quantizer: RuleQuantizer, weighs: bool) -> tuple[Tensor, Tensor | None]:
        # A large weight counts for more than its input's variance says: where the output is large, so is that input.
        variance = self._matrix.diagonal(dim1=1, dim2=2)[..., None]
        shares = variance * self._target.square()
        importance = variance * (1 + (shares / shares.mean(1, keepdim=True)).nan_to_num(0.0))
        importance = importance / importance.mean((1, 2), keepdim=True)
        both = map(self._restored, (self._target, importance.expand_as(self._target)))
        rows, counts = (quantizer.form.rows(self._layer.weight_by_output(x)) for x in both)
        return rows, counts if weighs else None

    def _search(self, apply: Callable[[Tensor], Any], candidates: Sequence[float], like: Tensor) -> None:
        """Applies the best candidate for each output, or for all if they share a scale. `like` is the scales."""
        options, costs = like.new_tensor(candidates), []
        for option in options:
            apply(option)
            rounded = self._rounder()[0]
            result = nearest_in_turn(self._target, self._factor, rounded)
            if self._thorough:  # it makes up for clipping, so that a narrower range can win
                refine(result, self._target, self._matrix, rounded)
            each = cost(result, self._target, self._matrix).flatten()
            costs.append(each if len(like) > 1 else each.sum(0, keepdim=True))
        best = options[torch.stack(costs).argmin(0)]
        apply(best.repeat_interleave(len(like) // len(best)))

    def solve(self) -> Tensor:
        """Float weights that the quantizer rounds to the best codes found."""
        rounded, grid, low, high = self._rounder()
        result = nearest_in_turn(self._target, self._factor, rounded)
        rounds = 0 if is_wide(self._layer.weight_quant) else 3 if self._is_small else 1
        for _ in range(rounds + _THOROUGH_ROUNDS * self._thorough):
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
        low, high = bounds(layer, self._clipped)
        scale, lowest, highest = map(self._arranged, (grid.scale, snap(low, grid), snap(high, grid)))
        zero_points = None if grid.zero_point is None else self._arranged(grid.zero_point)
        limits: list[Pairs | Sums] = [Pairs(self._order, lowest, highest, n)] if (n := pair_limit(layer)) else []
        limits += [] if bits is None or self._input_grid is None else [Sums(layer, bits, scale, self._input_grid)]

        steps, floors, ceilings = (x.unbind(1) for x in (scale, lowest, highest))
        is_uniform = grid.is_uniform

        def rounded(x: Tensor, index: int) -> Tensor:
            step = steps[index]
            if is_uniform:  # the nearest step, whatever the grid's own rounding
                x = (x / step).round_().mul_(step)
            else:
                zero_point = None if zero_points is None else zero_points[:, index]
                x = attrs.evolve(grid, scale=step, zero_point=zero_point).steps(x) * step
            for limit in limits:
                x = limit.limited(x, step, index)
            x = x.clamp_min_(floors[index]).clamp_max_(ceilings[index])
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
    errors, values = torch.zeros_like(target), []
    for block in _blocks(target):
        feedback = factor[:, block, block.start :] / factor.diagonal(dim1=1, dim2=2)[:, block, None]
        size, own = block.stop - block.start, errors[:, block]
        wanted = torch.baddbmm(target[:, block], feedback[..., size:], errors[:, block.stop :])
        for index, x, weights, aim, error in _rows(block, wanted, feedback[..., :size], target[:, block], own):
            values.append(rounded(torch.baddbmm(x, weights, own)[:, 0], index))
            torch.sub(aim, values[-1][:, None], out=error)
    return torch.stack(values[::-1], 1)


def refine(result: Tensor, target: Tensor, matrix: Tensor, rounded: Rounder) -> None:
    """One round of coordinate descent, in place: each input's weights move to their best points, given all others."""
    errors = target - result
    for block in _blocks(target):
        pull = matrix[:, block] / matrix.diagonal(dim1=1, dim2=2)[:, block, None]
        wanted = torch.baddbmm(result[:, block], pull, errors)
        moves, values = torch.zeros_like(wanted), []
        for index, x, weights, old, move in _rows(block, wanted, -pull[..., block], result[:, block], moves):
            values.append(rounded(torch.baddbmm(x, weights, moves)[:, 0], index))
            torch.sub(values[-1][:, None], old, out=move)
        result[:, block] = torch.stack(values[::-1], 1)
        errors[:, block] -= moves


def _blocks(target: Tensor) -> list[slice]:
    """Of inputs, from the last."""
    count = target.shape[1]
    return [slice(start, min(start + _BLOCK, count)) for start in reversed(range(0, count, _BLOCK))]


def _rows(block: slice, *tensors: Tensor) -> Iterator[Any]:
    """From the block's last input: its place, and its row of each tensor. One `split` is far quicker than indexing."""
    return reversed([*zip(range(block.start, block.stop), *(x.split(1, 1) for x in tensors), strict=True)])  # type: ignore[no-any-return]


def cost(result: Tensor, target: Tensor, matrix: Tensor) -> Tensor:
    """For each output, as (groups, outputs)."""
    error = result - target
    return (error * (matrix @ error)).sum(1)
