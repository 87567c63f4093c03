"""Moves range between neighbouring layers, channel by channel, to where it costs the least rounding noise."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from core.errors import CalibrationError
from core.graph.inputs import Inputs
from core.graph.notes import notes
from core.ptq.balance import best_factors, by_input
from core.ptq.batches import progress_bar, running
from core.ptq.channels import Survey
from core.ptq.regions import Region, find_regions
from core.ptq.walks import Route, Walk, routes_of
from core.quant.quantizers import TrackingQuantizer


def equalize_regions(model: nn.Module, batches: Sequence[Inputs], progress: bool) -> set[str]:
    """Returns the paths of the layers whose inputs it has balanced. Raises `TraceError` if tracing fails."""
    routes = routes_of(model, batches)
    steps = Walk(routes[0], routes[0].example, {}).steps()
    shapes = {node: x.shape for node, x in steps if isinstance(x, Tensor) and x.is_floating_point()}
    regions = find_regions(model, routes[0].graph, shapes)
    if not regions or any(_calls(route) != _calls(routes[0]) for route in set(routes)):
        return set()
    axes = {node: region.axis for region in regions for node in (*region.sources, *region.sinks, *region.quantizers)}
    survey = Survey(axes, axes)
    with progress_bar(batches, "Equalizing", "batch", progress) as bar:
        for index, inputs in enumerate(bar):
            with running(model, inputs, index):
                survey.observe(Walk(routes[index], inputs, {}))
    if not survey.is_finite:
        cause = "NaN or infinity came up while the model ran on the data."
        raise CalibrationError(cause, "Remove them from the data and the weights.", type(model).__name__)
    for region in regions:
        _rescale(region, best_factors(region, survey), survey)
    for quantizer in (each for node in axes for each in notes(node).layer.children()):
        if isinstance(quantizer, TrackingQuantizer):
            quantizer.forget_scale()
    return {str(node.target) for region in regions for node in region.sinks}


def _calls(route: Route) -> list[Any]:
    return [notes(node).name for node in route.nodes if node.op.startswith("call")]


def _rescale(region: Region, factors: Tensor, survey: Survey) -> None:
    """Keeps the survey right for the regions that come later."""
    for node in region.sources:
        layer = notes(node).layer
        layer.weight /= factors.view(-1, *[1] * (layer.weight.dim() - 1))
        if layer.bias is not None:
            layer.bias /= factors
        survey.result(node).divide(factors)
    for node in region.sinks:
        layer, channels = notes(node).layer, survey.input(node)
        each, weight = factors.repeat_interleave(len(channels.peak) // region.channels), by_input(layer)
        layer.weight.copy_((weight * each.view(len(weight), 1, -1, 1)).reshape(layer.weight.shape))
        channels.divide(each)
