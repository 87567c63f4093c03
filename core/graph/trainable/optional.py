"""Lets a recording run without the optional arguments that no layer's weights meet, such as the labels for a loss."""

from typing import Any

import attrs
from torch import Tensor, fx

from core.errors import TraceError
from core.graph import runtime
from core.graph.notes import annotate, notes
from core.graph.objects import Opaque
from core.graph.recording.execution import input_nodes
from core.graph.recording.recorder import function_name
from core.graph.recording.replay import scrambled
from core.graph.trainable.program import Program, dependents
from core.graph.trainable.trials import Outcome, Trials
from core.graph.wrappers import guard
from core.tensor.nesting import map_leaves


def with_optional_arguments(program: Program, trials: Trials) -> Program:
    """A program that also equals the model without those arguments, or else `program` itself."""
    example = program.example
    given, parameters = example.tree.join(example.tensors), example.signature.parameters
    inputs = dict(zip(example.tree.names, input_nodes(program.graph), strict=True))

    def is_optional(name: str) -> bool:
        if not isinstance(given[name], Tensor) or name not in parameters or parameters[name].default is not None:
            return False
        layers = [notes(node).layer for node in dependents([inputs[name]]) if node.op == "call_module"]
        return all(next(layer.parameters(), None) is None for layer in layers)

    names = tuple(filter(is_optional, given))
    if not names or len(names) == len(inputs):
        return program
    without = example.without(names)
    try:
        other = trials.record(without).graph
    except TraceError:
        return program
    graph = _joined(program.graph, other, names)
    if graph is None:
        return program
    joined = attrs.evolve(program, graph=graph, optional=names)
    larger = scrambled(without.take(without.batch_size + 1))
    holds = trials.outcomes(joined, example, without) == {Outcome.EQUAL}
    return joined if holds and trials.compare(joined, larger) is not Outcome.DIFFERS else program


def _joined(main: fx.Graph, other: fx.Graph, names: tuple[str, ...]) -> fx.Graph | None:
    """A copy of `main` that can also give the result of `other`. None if that needs a further input or effect."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    unmatched: dict[Any, list[fx.Node]] = {}

    def call_of(node: fx.Node) -> Any:
        return map_leaves(lambda x: copies[x] if isinstance(x, fx.Node) else x, (tuple(node.args), dict(node.kwargs)))

    def copied(node: fx.Node) -> fx.Node:
        args, kwargs = call_of(node)
        return annotate(graph.create_node(node.op, node.target, args, kwargs, name=node.name), node)

    for node in list(main.nodes)[:-1]:
        copies[node] = copied(node)
        unmatched.setdefault(_key(node, call_of(node)), []).append(copies[node])
    for node in list(other.nodes)[:-1]:
        twins = unmatched.get(_key(node, call_of(node)))
        if not twins and node.target is not guard and (notes(node).has_effect or node.op == "placeholder"):
            return None
        copies[node] = twins.pop(0) if twins else copied(node)
    optional = [node for node in input_nodes(graph) if notes(node).name in names]
    results = [call_of(each.output_node())[0][0] for each in (main, other)]
    graph.output(annotate(graph.call_function(runtime.if_given, (optional, *results)), name="result"))
    return graph


def _key(node: fx.Node, call: Any) -> Any:
    """Equal for nodes that compute the same."""
    target: Any = node.target
    what = function_name(target) if callable(target) else notes(node).name
    if node.op == "get_attr" and not notes(node).is_state:
        what = repr(notes(node).value.tolist())
    return node.op, what, notes(node).only_when, repr(map_leaves(lambda x: id(x) if isinstance(x, Opaque) else x, call))
