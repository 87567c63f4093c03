"""Gives each site its handler, and collects every problem on the way."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import fx, nn

from core.backend.handler import AsIsHandler, BaseHandler
from core.backend.report import Problem
from core.errors import CoreError, PluginError
from core.graph.leaves import overrides_forward
from core.graph.recording.execution import execute
from core.graph.recording.replay import scrambled
from core.graph.sites.preparation import Prepared
from core.graph.sites.site import Site
from core.nn import QuantLayer
from core.nn.weighted import WeightedLayer
from core.quant.quantizers import BiasQuantizer
from core.tensor import algebra

if TYPE_CHECKING:
    from core.backend.manager import BaseManager


def build_handlers(prepared: Prepared, manager: "BaseManager") -> tuple[dict[fx.Node, BaseHandler], list[Problem]]:
    handlers: dict[fx.Node, BaseHandler] = {}
    problems = list(_model_problems(prepared))
    for failure in manager._registry.failures:
        problems.append(Problem(failure.layer, f"this plugin is left out: {failure.cause}", failure.remedy, "warning"))
    absorbed: set[Site] = set()
    by_site: dict[Site, list[Problem]] = {}
    for node, site in prepared.sites.items():
        if site in absorbed:
            continue
        choice = _choose(site, manager)
        if isinstance(choice, Problem):
            by_site[site] = [choice]
            continue
        try:
            handler = choice()
            handler.site, handler.manager = site, manager
            handler.prepare_for_export(site)
        except PluginError:
            raise
        except CoreError as error:
            by_site[site] = [Problem(site.name, error.cause, error.remedy)]
            continue
        except Exception as error:
            remedy = f"Report this to the makers of `{choice.__module__}`."
            raise PluginError(f"{choice.__name__} failed: {error!r}.", remedy, site.name) from error
        handlers[node] = handler
        absorbed.update(handler.absorbed)
    manager.review(list(handlers.values()))
    by_site |= {handler.site: handler._problems for handler in handlers.values()}
    return handlers, problems + [problem for site in prepared.sites.values() for problem in by_site.get(site, ())]


def _choose(site: Site, manager: "BaseManager") -> type[BaseHandler] | Problem:
    layer, target = site.layer, manager.name
    candidates: list[Any] = [site.function] if layer is None else list(type(layer).__mro__)
    if isinstance(layer, QuantLayer):  # a handler for the float layer would drop the quantizers
        candidates = [cls for cls in candidates if issubclass(cls, QuantLayer)]
    found = manager._registry.handler_for(site, candidates)
    kind = type(layer).__name__ if layer is not None else site.name.rpartition(".")[2]
    if found is None:
        if not isinstance(layer, QuantLayer) and manager.keeps(site):
            return AsIsHandler
        what = f"{kind}, which stands for its `{site.part}`" if site.part else kind
        remedy = "Use layers that the target supports, or register a handler through the `core_handlers` hook."
        return Problem(site.name, f"target '{target}' has no handler for {what}.", remedy)
    handler, handled = found
    if layer is not None and handled not in (nn.Module, QuantLayer) and overrides_forward(layer, handled):
        message = f"{kind} changes what {handled.__name__} computes, and target '{target}' has no handler for it."
        return Problem(site.name, message, "Move the extra work into a parent module, or register a handler for it.")
    return handler


def _model_problems(prepared: Prepared) -> Iterator[Problem]:
    """What is wrong for any target."""
    trace, sites = prepared.trace, prepared.sites
    if not any(isinstance(site.layer, QuantLayer) for site in sites.values()):
        name = type(trace.model).__name__
        yield Problem(name, "nothing in it is quantized.", "Build it from the layers of `core.nn`.", "warning")
    elsewhere = execute(trace.graph, scrambled(trace.example).tensors)
    for node, site in sites.items():
        if site.quantizes and site.output_grid is not None and not algebra.same(site.output_grid, elsewhere[node].grid):
            remedy = "Keep the scale as state that stands still in eval mode."
            yield Problem(site.name, "its grid changes with the input, but a file holds one grid.", remedy)
        if isinstance(site.layer, WeightedLayer):
            yield from _bias_problems(site, site.layer)


def _bias_problems(site: Site, layer: WeightedLayer) -> Iterator[Problem]:
    if layer.bias is not None and isinstance(layer.bias_quant, BiasQuantizer):
        bias = layer.quant_bias(site.input_grids[0])
        if ((bias.value - layer.bias).abs() > bias.scale + 1e-6 * layer.bias.abs()).any():
            message = f"its bias does not fit in {bias.bit_width} bits at this weight scale, and is clipped."
            remedy = "Give IntBias more bits. A `Binary` weight, or one with a `Fixed` scale, cannot widen."
            yield Problem(site.name, message, remedy, "warning")
