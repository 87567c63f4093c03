"""The model with a handler in the place of each site."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.backend.handler import BaseHandler
from core.errors import CoreError, UnsupportedError
from core.graph.inputs import unique
from core.graph.notes import notes
from core.graph.recording.execution import Values, arguments, evaluate, execute, output_nodes
from core.graph.recording.trace import Trace
from core.graph.sites.free_sizes import Axes
from core.graph.sites.site import Site


class LoweredModel(nn.Module):
    """What a manager writes out. It runs: a flat list of tensors goes in, and a flat tuple comes out.

    Attributes:
        handlers: In the order in which they run, each with its `site`. Absorbed sites have none.
        example: Input tensors on which it runs.
        input_names: The names of the inputs, from `forward`'s parameters.
        output_names: The names of the outputs: their keys, else `output`, `output_0` and so on.
        output_sites: The site that gives each output; None for an input of the model or a constant.
        batched: For each input, whether its first dimension may have any size.
        free_sizes: For each input, the names of its other dimensions that may, from `dynamic_axes`.
    """

    def __init__(
        self,
        trace: Trace,
        sites: Mapping[fx.Node, Site],
        handlers: Mapping[fx.Node, BaseHandler],
        dynamic: bool,
        free: Axes = (),
    ) -> None:
        super().__init__()
        self.handlers = tuple(handlers.values())
        self.example = tuple(trace.example.tensors)
        self.input_names = trace.example.tree.names
        self.output_names = trace.outputs.names
        self.output_sites = tuple(sites.get(node) for node in output_nodes(trace.graph))
        self.batched = tuple(dynamic and flag for flag in trace.example.batched)
        self.free_sizes = free or tuple(dict[int, str]() for _ in self.example)
        self._graph = trace.graph
        self._sites = sites
        self._handler_at = handlers
        heads = {site: node for node, handler in handlers.items() for site in (handler.site, *handler.absorbed)}
        self._head_of = {node: heads[site] for node, site in sites.items()}
        self._constants: dict[fx.Node, str] = {}
        # Children and buffers are named after the model's own, and give the file's tensors their names.
        taken = set(dir(self))
        for handler in self.handlers:
            self.add_module(unique(_identifier(handler.site.key), taken), handler)
        for node in trace.graph.find_nodes(op="get_attr"):
            self._constants[node] = unique(_identifier(notes(node).name), taken)
            self.register_buffer(self._constants[node], notes(node).value)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return Run(self, inputs).outputs()

    def inspect(self, *inputs: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """The outputs, and the real values of each handler's result under the `key` of its last site."""
        run = Run(self, inputs)
        return run.outputs(), self._decoded(run.results())

    def _decoded(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        by_key = {handler.last_site.key: handler for handler in self.handlers}
        return {key: by_key[key].decode(result) if key in by_key else result for key, result in results.items()}


class Run:
    """One run of a lowered model.

    Attributes:
        values: Each node's value, as its handler returned it. An absorbed site has that of the handler's last site.
        calls: The arguments and keywords that each handler got.
    """

    def __init__(self, lowered: LoweredModel, inputs: Sequence[Tensor]) -> None:
        self._lowered = lowered
        self._real: dict[fx.Node, Any] = {}
        self.calls: dict[fx.Node, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        execution = execute(lowered._graph, inputs, self._step)
        self.values = dict(execution.values)
        self.values.update(execution.steps())

    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._decode(node) for node in output_nodes(self._lowered._graph))

    def results(self) -> dict[str, Tensor]:
        """What each handler returned, under the `key` of its last site."""
        found = {handler.last_site.key: self.values[node] for node, handler in self._lowered._handler_at.items()}
        return {key: value for key, value in found.items() if isinstance(value, Tensor)}

    def _decode(self, node: fx.Node) -> Any:
        head = self._lowered._head_of.get(node)
        if head is None:
            return self.values[node]
        if head not in self._real:
            self._real[head] = self._lowered._handler_at[head].decode(self.values[head])
        return self._real[head]

    def _step(self, node: fx.Node, values: Values) -> Any:
        lowered = self._lowered
        if node in lowered._constants:
            return getattr(lowered, lowered._constants[node])
        if node not in lowered._sites:
            return evaluate(node, {source: self._measured(source, values) for source in node.all_input_nodes})
        if node not in lowered._handler_at:  # absorbed: the handler before it has already done its work
            return self.values[lowered._head_of[node]]
        handler = lowered._handler_at[node]
        try:
            given = values if handler.takes_encoded else {x: self._decode(x) for x in node.all_input_nodes}
            self.calls[node] = args, kwargs = arguments(node, given)
            return handler(*args, **kwargs)
        except CoreError:
            raise
        except Exception as error:
            cause = f"it cannot be exported: {type(error).__name__}: {first_line(error)}"
            raise UnsupportedError(cause, REWRITE_REMEDY, handler.site.name) from error

    def _measured(self, node: fx.Node, values: Values) -> Any:
        """What a size is read from. An absorbed or encoded result need not have its site's shape."""
        site = self._lowered._sites.get(node)
        if site is None or site.output_shape is None or any((*self._lowered.batched, *self._lowered.free_sizes)):
            return values[node]
        return torch.empty(site.output_shape, device="meta")


REWRITE_REMEDY = "Write it with other torch operators, or register a handler for it."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


class Structured(nn.Module):
    """A lowered model that returns what the original does, in its tuples and dicts."""

    def __init__(self, lowered: LoweredModel, trace: Trace) -> None:
        super().__init__()
        self.lowered = lowered
        self._outputs = trace.outputs

    def forward(self, *inputs: Tensor) -> Any:
        return self._outputs.join(self.lowered(*inputs))
