"""Moves range between neighbouring layers, channel by channel, to where it costs the least rounding noise."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx, nn

from core.errors import CalibrationError
from core.graph.inputs import Inputs
from core.nn.weighted import WeightedLayer
from core.ptq.batches import running
from core.ptq.regions import Region, find_regions
from core.ptq.walks import Route, Walk, routes_of
from core.quant.quantizers import RuleQuantizer, TrackingQuantizer

_STEPS = 60
_LEARNING_RATE = 0.1
_MAX_LOG_FACTOR = float(os.environ.get("MAXLOG", 4))
_NORM = 8  # a norm of this order stands in for the largest value, so that more than one channel has a gradient
# A channel that was quiet on this data may not be on other data. It counts as this share of a typical one at least.
_FLOOR = float(os.environ.get("FLOOR", 0.5))


@attrs.define
class _Channels:
    """For each channel of a tensor, or each feature of a flattened one, in the float model."""

    peak: Tensor
    squares: Tensor
    count: int

    @property
    def power(self) -> Tensor:
        return self.squares / self.count


def equalize_regions(model: nn.Module, batches: Sequence[Inputs], bar: Callable[[Any], Iterable[Inputs]]) -> None:
    """Raises `TraceError` if the model cannot be recorded."""
    routes = routes_of(model, batches)
    route = routes[0]
    steps = Walk(route, batches[0], {}).steps()
    shapes = {node: x.shape for node, x in steps if isinstance(x, Tensor) and x.is_floating_point()}
    regions = find_regions(model, route.graph, shapes)
    if not regions or any(_layers(other) != _layers(route) for other in set(routes)):
        return
    watched = {(_key(node), region.axis) for region in regions for node in region.quantizers}
    weighted = {node for region in regions for node in (*region.sinks, *region.sources)}
    seen: dict[Any, _Channels] = {}
    for index, inputs in enumerate(bar(batches)):
        with running(model, inputs, index):
            _observe(Walk(routes[index], inputs, {}), watched, {node.target for node in weighted}, seen)
    if not all(bool(each.squares.isfinite().all()) for each in seen.values()):
        cause = "NaN or infinity came up while the model ran on the data."
        raise CalibrationError(cause, "Remove them from the data and the weights.", type(model).__name__)
    for region in regions:
        _rescale(region, _best_factors(region, seen), seen)
        layers = [node.meta["layer"] for node in (*region.sources, *region.sinks, *region.quantizers)]
        for quantizer in (each for layer in layers for each in layer.children()):
            if isinstance(quantizer, TrackingQuantizer):
                quantizer.reset()


def _layers(route: Route) -> list[Any]:
    return [node.meta.get("name") for node in route.nodes if node.op.startswith("call")]


def _key(node: fx.Node) -> tuple[Any, int]:
    """Names a call in any route of the model."""
    return node.target, node.graph.find_nodes(op="call_module", target=node.target).index(node)


def _observe(walk: Walk, watched: set[Any], weighted: set[Any], seen: dict[Any, _Channels]) -> None:
    def note(key: Any, x: Tensor, axis: int) -> None:
        dims = [dim for dim in range(x.dim()) if dim != axis % x.dim()]
        x = x.float() if dims else x.float()[None]
        peak = torch.maximum(x.amax(dims or 0), -x.amin(dims or 0))
        new = _Channels(peak, torch.linalg.vector_norm(x, dim=dims or 0).square(), x.numel() // len(peak))
        old = seen.get(key)
        seen[key] = new if old is None else _Channels(old.peak.maximum(peak), old.squares + new.squares, old.count + new.count)

    for position, node in enumerate(walk.route.nodes):
        layer = node.meta.get("layer")
        if isinstance(layer, WeightedLayer) and node.target in weighted:
            note((node.target, "input"), walk.input_at(position), 1 - layer.weight.dim())
        if node.op == "call_module":
            x = dict(walk.steps(position + 1))[node]
            if isinstance(layer, WeightedLayer) and node.target in weighted:
                note((node.target, "output"), x, 1 - layer.weight.dim())
            for axis in (1, -1):
                if (_key(node), axis) in watched:
                    note(_key(node), x, axis)


def _best_factors(region: Region, seen: dict[Any, _Channels]) -> Tensor:
    """Minimizes a model of the noise at the sinks' outputs: each quantizer adds its step squared, over 12."""
    channels = region.channels

    def runs(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], channels, -1)

    def floored(x: Tensor) -> Tensor:
        return x.clamp(min=_FLOOR * float(x.mean()) + 1e-30)

    terms: list[Callable[[Tensor], Tensor]] = []
    gain = 0.0  # how much of each channel's noise reaches the outputs, relative to their power
    for node in region.sinks:
        layer, power = node.meta["layer"], floored(seen[node.target, "input"].power)
        weight, total = _by_input(layer), seen[node.target, "output"].power.sum().clamp(min=1e-30)
        groups, outputs, inputs, taps = weight.shape
        gain = gain + runs(weight.square().sum((1, 3)).flatten()).sum(1) / total
        if isinstance(layer.weight_quant, RuleQuantizer):
            form, peaks = layer.weight_quant.form, weight.abs().amax(3)

            def of_sink(s: Tensor, form: Any = form, peaks: Tensor = peaks, power: Tensor = power * taps / total) -> Tensor:
                s = s.repeat_interleave(len(power) // channels).view(len(peaks), 1, -1)
                reach = _largest(peaks * s, 2) if form.channels else _largest(peaks * s).expand(peaks.shape[:2])
                return ((reach / form.max_code).square() * (power.view(s.shape) / s.square()).sum(2)).sum()

            terms.append(of_sink)
    rounded = [(node.meta["layer"].act_quant.form, floored(runs(seen[_key(node)].peak).amax(1)), 1.0) for node in region.quantizers]
    for node in region.sources:
        layer = node.meta["layer"]
        if isinstance(layer, WeightedLayer) and isinstance(layer.weight_quant, RuleQuantizer):
            groups, outputs, _, taps = _by_input(layer).shape
            power = (seen[node.target, "input"].power.view(groups, -1).sum(1) * taps).repeat_interleave(outputs)
            rounded.append((layer.weight_quant.form, layer.weight.float().abs().flatten(1).amax(1), power))
    for form, peak, power in rounded:
        if form.channels is None:
            steps = form.max_code if form.symmetric else (form.max_code - form.min_code) / 2
            terms.append(lambda s, p=peak / steps, g=gain * power: _largest(p / s).square() * (g * s.square()).sum())  # type: ignore[misc]
    return _minimize(terms, torch.zeros(channels, device=region.sinks[0].meta["layer"].weight.device))


def _minimize(terms: list[Callable[[Tensor], Tensor]], start: Tensor) -> Tensor:
    """Adam's steps, on logarithms. The noise is convex in them."""
    logs, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
    for step in range(1, _STEPS * bool(terms) + 1):
        with torch.enable_grad():
            logs.requires_grad_()
            noise = torch.stack([term(logs.exp()) for term in terms]).sum()
            # Channels that add no noise either way stay as they are.
            (slope,) = torch.autograd.grad(noise.clamp(min=1e-30).log() + float(os.environ.get("REG", 0.01)) * logs.square().mean(), logs)
        mean, square = mean.lerp(slope.nan_to_num(), 0.2), square.lerp(slope.nan_to_num().square(), 0.05)
        move = mean / (1 - 0.8**step) / ((square / (1 - 0.95**step)).sqrt() + 1e-3 / len(logs))
        logs = (logs.detach() - _LEARNING_RATE * (1 - step / (_STEPS + 1)) * 2 * move).clamp(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
    return logs.detach().exp()


def _largest(x: Tensor, dim: int | None = None) -> Tensor:
    top = x.detach().amax(dim if dim is not None else [], keepdim=True).clamp(min=1e-30)
    return (torch.linalg.vector_norm(x / top + 1e-4, _NORM, dim, keepdim=True) * top).squeeze(dim if dim is not None else [*range(x.dim())])


def _by_input(layer: WeightedLayer) -> Tensor:
    """The weight as (groups, outputs, input channels, kernel)."""
    weight, groups = layer.weight.detach().float(), getattr(layer, "groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _rescale(region: Region, factors: Tensor, seen: dict[Any, _Channels]) -> None:
    """Keeps `seen` right for the regions that come later."""
    for node in region.sources:
        layer = node.meta["layer"]
        layer.weight /= factors.view(-1, *[1] * (layer.weight.dim() - 1))
        if layer.bias is not None:
            layer.bias /= factors
        if (node.target, "output") in seen:
            seen[node.target, "output"].squares /= factors.square()
    for node in region.sinks:
        layer, channels = node.meta["layer"], seen[node.target, "input"]
        each = factors.repeat_interleave(len(channels.peak) // region.channels)
        weight = _by_input(layer)
        layer.weight.copy_((weight * each.view(len(weight), 1, -1, 1)).reshape(layer.weight.shape))
        channels.squares /= each.square()
