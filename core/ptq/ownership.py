"""Counts the readers of each parameter. A method may change only those that one layer alone reads."""

from collections import Counter
from collections.abc import Iterable

from torch import fx, nn

from core.graph.module import Scope, TracedModule


def reader_counts(model: nn.Module, nodes: Iterable[fx.Node] = ()) -> Counter[int]:
    """By id: the modules that hold it, and the `nodes` that read it directly. A traced model's scopes only name it."""
    layers = [module for module in model.modules() if not isinstance(module, Scope | TracedModule)]
    counts = Counter(id(x) for layer in layers for x in layer.parameters(recurse=False))
    parameters = dict(model.named_parameters())
    counts.update(id(parameters[node.target]) for node in nodes if node.op == "get_attr" and node.target in parameters)
    return counts
