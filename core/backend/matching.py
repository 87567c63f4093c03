"""Gives each site its handler, and collects every problem on the way."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx, nn

from core.backend.claims import unclaimed_grid
from core.backend.handler import AsIsHandler, BaseHandler, Chain
from core.backend.registry import Registry
from core.backend.report import Problem
from core.errors import CoreError, PluginError
from core.graph.isolation import unshared
from core.graph.leaves import overrides_forward
from core.graph.recording.execution import execute
from core.graph.recording.replay import scrambled
from core.graph.sites.accumulators import accumulator_bits
from core.graph.sites.preparation import Prepared
from core.graph.sites.site import Site, layer_tensors
from core.nn import QuantLayer
from core.nn.weighted import WeightedLayer
from core.quant.accumulators import accumulator_bits_of
from core.quant.quantizers import BiasQuantizer
from core.tensor import algebra


def match_handlers(
    prepared: Prepared, manager: Any, registry: Registry
) -> tuple[dict[fx.Node, BaseHandler], list[Problem]]:
    handlers: dict[fx.Node, BaseHandler] = {}
    problems = list(_model_problems(prepared))
    for failure in registry.failures:
        problems.append(Problem(failure.layer, f"this plugin is left out: {failure.cause}", failure.remedy, "warning"))
    absorbed: set[Site] = set()
    by_site: dict[Site, list[Problem]] = {}
    for node, site in prepared.sites.items():
        with unshared(site.layer):  # a handler may write to its layer
            site._held = layer_tensors(site)  # so that the weight is quantized once
            problems += [*_bias_problems(site), *_accumulator_problems(site)]
            found = None if site in absorbed else _prepared_handler(site, manager, registry)
            site._held = None
        if isinstance(found, Problem):
            by_site[site] = [found]
        elif found is not None:
            handlers[node] = found
            absorbed.update(found.absorbed)
    manager.review(list(handlers.values()))
    by_site |= {handler.site: handler._problems for handler in handlers.values()}
    return handlers, problems + [problem for site in prepared.sites.values() for problem in by_site.get(site, ())]


def _prepared_handler(site: Site, manager: Any, registry: Registry) -> BaseHandler | Problem:
    choice = _choose(site, manager, registry)
    if isinstance(choice, Problem):
        return choice
    if refusal := unclaimed_grid(choice, site, manager.name):
        return refusal
    try:
        handler = choice()
        handler.site, handler.manager = site, manager
        if site.inner:
            chains = {part: _chain(sites, manager, registry, handler._problems) for part, sites in site.inner.items()}
            handler.inner = nn.ModuleDict(chains)
        handler.prepare_for_export(site)
    except PluginError:
        raise
    except CoreError as error:
        return Problem(site.name, error.cause, error.remedy)
    except Exception as error:
        remedy = f"Report this to the makers of `{choice.__module__}`."
        raise PluginError(f"{choice.__name__} failed: {error!r}.", remedy, site.name) from error
    handler._problems += filter(None, (unclaimed_grid(choice, each, manager.name) for each in handler.absorbed))
    return handler


def _chain(sites: Sequence[Site], manager: Any, registry: Registry, problems: list[Problem]) -> Chain:
    chain = Chain()
    for site in sites:
        found = _prepared_handler(site, manager, registry)
        problems += [*_accumulator_problems(site), *([found] if isinstance(found, Problem) else found._problems)]
        chain.extend([] if isinstance(found, Problem) else [found])
    return chain


def _choose(site: Site, manager: Any, registry: Registry) -> type[BaseHandler] | Problem:
    layer, target = site.layer, manager.name
    candidates: list[Any] = [site.function] if layer is None else list(type(layer).__mro__)
    if isinstance(layer, QuantLayer):  # a handler for the float layer would drop the quantizers
        candidates = [cls for cls in candidates if issubclass(cls, QuantLayer)]
    found = registry.handler_for(site, candidates)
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
    quantizing: dict[fx.Node, Any] = {
        node: site for node, site in sites.items() if site.quantizes and not _is_dynamic(site)
    }
    if all(site.layer.act_quant._is_steady for site in quantizing.values()):
        return
    for node, elsewhere in execute(trace.graph, scrambled(trace.example).tensors).steps():
        if node in quantizing and not algebra.same(quantizing[node].output_grid, elsewhere.grid):
            remedy = "Keep the scale as state that stands still in eval mode."
            yield Problem(sites[node].name, "its grid changes with the input, but a file holds one grid.", remedy)


def _is_dynamic(site: Site) -> bool:
    return site.output_grid is not None and site.output_grid.dynamic is not None


def _accumulator_problems(site: Site) -> Iterator[Problem]:
    """The proof of `accumulator_bits`, from the integers that the handler gets."""
    limit = accumulator_bits_of(getattr(site.layer, "weight_quant", None))
    if limit is not None and site.input_grids and (needed := accumulator_bits(site) or 0) > limit:
        message = f"its sums can need {needed} bits, and its `accumulator_bits` is {limit}."
        yield Problem(
            site.name, message, "Remove the `constraint` that keeps its scale from widening, or allow more bits."
        )


def _bias_problems(site: Site) -> Iterator[Problem]:
    layer: Any = site.layer
    bias = site.bias
    is_int_bias = isinstance(layer, WeightedLayer) and isinstance(layer.bias_quant, BiasQuantizer) and bias is not None
    if is_int_bias and ((bias.value - layer.bias).abs() > bias.scale + 1e-6 * layer.bias.abs()).any():
        message = f"its bias does not fit in {bias.bit_width} bits at this weight scale, and is clipped."
        remedy = "Give IntBias more bits. A `Binary` weight, or one with a `Fixed` scale, cannot widen."
        yield Problem(site.name, message, remedy, "warning")
