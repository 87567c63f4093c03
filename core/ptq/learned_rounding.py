"""Learns the rounding and the ranges of one block by gradient descent on the error of its output.

GPTQ sees one layer, and counts each output alike. The block's error also shows which outputs an activation lets
through, and what a residual sum adds. As in AdaRound (Nagel et al., 2020) and BRECQ (Li et al., 2021), the weights'
codes are learned, but here from GPTQ's, with straight-through gradients.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from core.nn.bypass import replaced
from core.nn.composite import parameter_of
from core.ptq.feeds import Block, Feed
from core.ptq.fitting import has_own_quantizer
from core.ptq.limits import bounds
from core.ptq.symmetries import learning_only
from core.ptq.walks import as_it_was
from core.ptq.weight_rounding import can_clip, is_wide
from core.quant.quantizers import RuleQuantizer, TrackingQuantizer
from core.tensor import QuantTensor
from core.tensor.quant_tensor import exact

STEPS = 600
# Learning rates: in steps of the grid, in logarithms, in shares of a layer's typical output, and in `growth`.
_CODE_RATE, _SCALE_RATE, _BIAS_RATE, _RANGE_RATE = 0.004, 0.001, 0.002, 0.005
_CELL = 0.49


class _Codes:
    """Stands in for a layer's weight quantizer: latent codes, and a factor on each scale."""

    def __init__(self, layer: Any, original: Tensor) -> None:
        self._layer, quantizer = layer, layer.weight_quant
        weight = layer._weight(layer._usual_input_grid())
        self._grid = grid = attrs.evolve(weight.grid, overflow="saturate", rounding="half_even")
        self._low, self._high = bounds(layer, layer.weight.to(grid.scale.dtype))
        self._lowest, self._highest = (grid.steps(layer.weight_by_output(x)) for x in (self._low, self._high))
        steps = grid.steps(exact(weight))
        # Each starts near the edge of its cell that the float weight lies beyond.
        self.latent = steps + _CELL * (layer.weight_by_output(original) / grid.scale - steps).tanh()
        self.log_gain = steps.new_zeros(quantizer.form.scale_shape(steps, quantizer))
        is_free = isinstance(quantizer, TrackingQuantizer) and not quantizer.form.power_of_two
        self.latent.requires_grad_()
        self.log_gain.requires_grad_(is_free or can_clip(quantizer))

    def __call__(self, weight: Tensor) -> QuantTensor:
        scale = self._grid.scale * self._for_each_weight(self.log_gain.exp())
        steps = self._steps() + (self.latent - self.latent.detach())
        return QuantTensor(steps * scale, attrs.evolve(self._grid, scale=scale))

    def _for_each_weight(self, gain: Tensor) -> Tensor:
        blocks = self._layer.weight_quant.form.blocks
        return gain if blocks is None else blocks.spread(gain, self.latent.shape)

    def _steps(self) -> Tensor:
        grid, latent = self._grid, self.latent.detach()
        steps = latent.round() if grid.is_uniform else grid.steps(latent * grid.scale)
        return steps.clamp_min_(self._lowest).clamp_max_(self._highest)  # type: ignore[no-any-return]

    def write(self) -> None:
        layer, gain = self._layer, self.log_gain.detach().exp()
        weight = layer.weight_as_stored(self._steps() * self._grid.scale).clamp(self._low, self._high)
        layer.weight.copy_(layer.weight_as_stored(layer.weight_by_output(weight) * self._for_each_weight(gain)))
        if isinstance(layer.weight_quant, TrackingQuantizer):
            layer.weight_quant.scale.view(gain.numel(), -1).mul_(gain.view(-1, 1))


def learn(
    feed: Feed, block: Block, ranges: Sequence[TrackingQuantizer], wanted: Mapping[int, list[Tensor]], deadline: float
) -> None:
    """Changes the open block in place. `ranges` are its activations' quantizers, and `wanted` its float outputs."""
    layers = {path: feed.layers[path] for path in block}
    codes = {x: _Codes(x, as_it_was(x, feed.originals).weight) for x in layers.values() if _can_learn(feed, x)}  # type: ignore[arg-type]
    groups: list[dict[str, Any]] = [
        {"params": [each.latent for each in codes.values()], "lr": _CODE_RATE},
        {"params": [each.log_gain for each in codes.values()], "lr": _SCALE_RATE},
        {"params": [each.growth for each in ranges], "lr": _RANGE_RATE},
    ]
    if not codes and not ranges:
        return
    for path, layer in layers.items():
        if layer in codes and feed.owns(layer._parameters.get("bias")):
            groups.append({"params": [layer.bias], "lr": _BIAS_RATE * _typical_output(feed, path, next(iter(wanted)))})
    optimizer, rates = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12), [group["lr"] for group in groups]
    order, start = random.Random(0), time.monotonic()
    indices = itertools.chain.from_iterable(order.sample([*wanted], len(wanted)) for _ in itertools.count())
    with contextlib.ExitStack() as stack:
        stack.enter_context(learning_only(feed.model, [x for group in groups[2:] for x in group["params"]]))
        for layer, each in codes.items():
            stack.enter_context(replaced(layer.weight_quant, each))  # type: ignore[arg-type]
        for step, index in zip(range(STEPS), indices, strict=False):
            done = max(step / STEPS, (time.monotonic() - start) / max(deadline - start, 1e-9))
            loss = squared_error(feed.outputs(index), wanted[index]) if done < 1 else None
            if loss is None or not loss.requires_grad:
                break
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - done)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    for each in codes.values():
        each.write()


def squared_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    pairs = [(a.float(), b.float()) for a, b in zip(found, wanted, strict=False) if a.shape == b.shape]
    errors = (a - b if b.sum().isfinite() else (a - b)[b.isfinite()] for a, b in pairs)
    return sum((error.square().sum() for error in errors), torch.zeros(()))


def can_learn_range(quantizer: Any) -> bool:
    if not isinstance(quantizer, TrackingQuantizer) or not quantizer.is_activation or quantizer.growth is None:
        return False
    return not (is_wide(quantizer) or quantizer.form.power_of_two or quantizer.constraint)


def _can_learn(feed: Feed, layer: Any) -> bool:
    quantizer = layer.weight_quant
    if not isinstance(quantizer, RuleQuantizer) or is_wide(quantizer) or quantizer.constraint is not None:
        return False
    form = quantizer.form
    is_plain = form.accumulator_bits is None and form.pair_limit is None and form.rounding.startswith(("half", "sto"))
    return is_plain and feed.owns(parameter_of(layer, "weight")) and has_own_quantizer(feed.model, layer)


def _typical_output(feed: Feed, path: str, index: int) -> float:
    layer, x = feed.layers[path], next((wanted for _, wanted in feed.inputs(path, index)), torch.zeros(1))
    rows = layer.weight_by_output(layer.weight).float().flatten(1)
    return float(rows.norm(dim=1).median() * x.float().square().mean().sqrt())
