"""The model with a handler in the place of each site."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from core.backend.handler import BaseHandler
from core.backend.site import Site
from core.errors import CoreError, UnsupportedError
from core.graph.execution import Values, arguments, evaluate, execute, output_nodes
from core.graph.inputs import unique
from core.graph.tracer import Trace


class LoweredModel(nn.Module):
    """What a manager writes out. It runs: a flat list of tensors goes in, and a flat tuple comes out.

    Attributes:
        handlers: In the order in which they run, each with its `site`. Absorbed sites have none.
        example: Input tensors on which it runs.
        input_names: The names of the inputs, from `forward`'s parameters.
        output_names: The names of the outputs: their keys, else `output`, `output_0` and so on.
        batched: For each input, whether its first dimension may have any size.
    """

    def __init__(
        self, trace: Trace, sites: Mapping[fx.Node, Site], handlers: Mapping[fx.Node, BaseHandler], dynamic: bool
    ) -> None:
        super().__init__()
        self.handlers = tuple(handlers.values())
        self.example = tuple(trace.example.tensors)
        self.input_names = trace.example.tree.names
        self.output_names = trace.outputs.names
        self.batched = tuple(dynamic and flag for flag in trace.example.batched)
        self._graph = trace.graph
        self._sites = sites
        self._handler_at = handlers
        self._constants: dict[fx.Node, str] = {}
        # Children and buffers are named after the model's own, and give the file's tensors their names.
        taken = set(dir(self))
        for handler in self.handlers:
            self.add_module(unique(_identifier(handler.site.key), taken), handler)
        for node in trace.graph.find_nodes(op="get_attr"):
            self._constants[node] = unique(_identifier(node.meta["name"]), taken)
            self.register_buffer(self._constants[node], node.meta["value"])
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.inspect(*inputs)[0]

    def inspect(self, *inputs: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """The outputs, and each handler's result under the `key` of the last site that it computes."""
        values = execute(self._graph, inputs, self._step)
        results = {
            [handler.site, *handler.absorbed][-1].key: values[node]
            for node, handler in self._handler_at.items()
            if isinstance(values[node], Tensor)
        }
        return tuple(values[node] for node in output_nodes(self._graph)), results

    def _step(self, node: fx.Node, values: Values) -> Any:
        if node in self._constants:
            return getattr(self, self._constants[node])
        if node not in self._sites:
            return evaluate(node, values)
        if node not in self._handler_at:  # absorbed: the handler before it has already done its work
            return next(values[source] for source in node.all_input_nodes if source in self._sites)
        handler = self._handler_at[node]
        args, kwargs = arguments(node, values)
        try:
            return handler(*args, **kwargs)
        except CoreError:
            raise
        except Exception as error:
            cause = f"it cannot be exported: {type(error).__name__}: {first_line(error)}"
            raise UnsupportedError(cause, REWRITE_REMEDY, handler.site.name) from error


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
