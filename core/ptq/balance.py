"""Finds a region's factors: those that give the least rounding noise at its sinks' outputs.

Each quantizer adds noise in proportion to its step squared, and the step follows the largest value that shares it.
Dividing a channel by `s` shrinks its values and its source's weights, and enlarges its sinks' weights and with them all
noise in that channel. The sum is convex in the logarithms of the factors.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, fx

from core.graph.notes import notes
from core.nn.weighted import WeightedLayer
from core.ptq.channels import Survey
from core.ptq.regions import Region
from core.quant.format import Format
from core.quant.quantizers import RuleQuantizer

Noise = Callable[[Tensor], Tensor]  # as a function of the factors

_STEPS = 50
_LEARNING_RATE = 0.25
_MAX_LOG_FACTOR = 4.0
_PULL = 0.01  # toward no change, for channels that add no noise either way
_NORM = 8  # a norm of this order stands in for the largest value, so that more than one channel has a gradient
# A channel that was quiet on this data may not be on other data. Beside its size before the activation, its peak is
# taken as at least this many times a typical channel's, and likewise its power.
_PEAK_FLOOR, _POWER_FLOOR = 1.5, 1.0
# A hidden layer's noise counts less than the last layer's. GPTQ takes the more of it away, the larger the kernel is.
_OF_OUTPUT, _OF_TAPS = 3.0, 0.5
_TINY = 1e-30


def best_factors(region: Region, survey: Survey) -> Tensor:
    return least_noise(list(_noises(region, survey)), region.channels, notes(region.sinks[0]).layer.weight.device)


def least_noise(noises: Sequence[Noise], channels: int, device: torch.device) -> Tensor:
    """The factors that minimize the sum."""
    logs = torch.zeros(channels, device=device)
    mean, square = torch.zeros_like(logs), torch.zeros_like(logs)
    for step in range(1, _STEPS + 1) if noises else ():  # Adam; importing torch's own takes seconds
        with torch.enable_grad():
            factors = logs.requires_grad_().exp()
            total = torch.stack([noise(factors) for noise in noises]).sum().clamp(min=_TINY)
            slope = torch.autograd.grad(total.log() + _PULL * logs.square().mean(), logs)[0].nan_to_num(0.0, 0.0, 0.0)
        mean, square = mean.lerp(slope, 0.2), square.lerp(slope.square(), 0.05)
        move = mean / (1 - 0.8**step) / ((square / (1 - 0.95**step)).sqrt() + 1e-3 / len(logs))
        logs = (logs.detach() - _LEARNING_RATE * (1 - step / _STEPS) * move).clamp(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
    return logs.exp()


def by_input(layer: WeightedLayer) -> Tensor:
    """The weight as (groups, outputs, input channels, kernel)."""
    weight, groups = layer.weight_by_output(layer.weight.detach()), layer.weight_layout.groups
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _noises(region: Region, survey: Survey) -> Iterator[Noise]:
    size = torch.stack([survey.result(node).power for node in region.sources]).sum(0).sqrt().clamp(min=_TINY**0.5)

    def floored(x: Tensor, unit: Tensor, floor: float) -> Tensor:
        """`x` has a value for each channel, or a run of them."""
        ratios = x.view(len(unit), -1) / unit[:, None]
        return (ratios.clamp(min=floor * ratios.mean()) * unit[:, None]).flatten()

    gains = {}  # how much of each channel's noise reaches the outputs, beside their variance
    for node in region.sinks:
        layer, total = notes(node).layer, survey.result(node).variance.sum().clamp(min=_TINY)
        weight, total = by_input(layer).float(), total / (_OF_OUTPUT if _is_last(node) else 1)
        gains[node] = weight.square().sum((1, 3)).view(region.channels, -1).sum(1) / total
        if isinstance(layer.weight_quant, RuleQuantizer):
            power = floored(survey.input(node).power, size.square(), _POWER_FLOOR) * weight.shape[3] ** _OF_TAPS / total
            form = layer.weight_quant.form
            peaks = [weight.abs().amax(3)] if form.symmetric else [weight.amax(3), -weight.amin(3)]
            yield functools.partial(_of_sink, form, torch.stack(peaks), power)
    for node in region.quantizers:
        form = notes(node).layer.act_quant.form
        if form.channels is None and region.reach[node]:
            gain = torch.stack([gains[sink] * share for sink, share in region.reach[node].items()]).sum(0)
            peak = survey.result(node).peak.view(region.channels, -1).amax(1)
            yield functools.partial(_of_shared_step, floored(peak, size, _PEAK_FLOOR) / half_range(form), gain)
    for node in region.sources:
        layer = notes(node).layer
        quantizer = layer.weight_quant if isinstance(layer, WeightedLayer) else None
        if isinstance(quantizer, RuleQuantizer) and quantizer.form.channels is None:
            groups, outputs, _, taps = (weight := by_input(layer).float()).shape
            power = (survey.input(node).power.view(groups, -1).sum(1) * taps).repeat_interleave(outputs)
            steps = weight.abs().amax((2, 3)).flatten() / half_range(quantizer.form)
            yield functools.partial(_of_shared_step, steps, torch.stack([*gains.values()]).sum(0) * power)


def _is_last(node: fx.Node) -> bool:
    """Whether no layer with weights comes after it."""
    later = list(node.users)
    for each in later:
        if isinstance(notes(each).layer, WeightedLayer):
            return False
        later += [user for user in each.users if user not in later]
    return True


def _of_sink(form: Format, peaks: Tensor, power: Tensor, factors: Tensor) -> Tensor:
    """`peaks` are the weights' as (sides, groups, outputs, input channels), and `power` is each input channel's."""
    factors = factors.repeat_interleave(len(power) // len(factors)).view(peaks.shape[1], 1, -1)
    scaled = peaks * factors
    reach = largest(scaled).mean(0) if form.channels else largest(scaled.flatten(1)).mean().expand(peaks.shape[1:3])
    return ((reach / half_range(form)).square() * (power.view(factors.shape) / factors.square()).sum(2)).sum()


def _of_shared_step(steps: Tensor, gain: Tensor, factors: Tensor) -> Tensor:
    """`steps` holds the step that each channel would need on its own."""
    return largest(steps / factors).square() * (gain * factors.square()).sum()


def half_range(form: Format) -> float:
    """The steps from zero to the largest magnitude."""
    return form.max_code if form.symmetric else (form.max_code - form.min_code) / 2


def largest(x: Tensor) -> Tensor:
    """Along the last dimension."""
    top = x.detach().amax(-1, keepdim=True).clamp(min=_TINY)
    powers = (x / top).clamp(min=1e-3).square().square().square()  # far quicker than `pow`
    return powers.sum(-1) ** (1 / _NORM) * top[..., 0]
