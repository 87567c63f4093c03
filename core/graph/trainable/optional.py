"""Lets a recording run without the optional arguments that serve only a loss, such as labels."""

import itertools
import re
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
    names = _labels(program, trials)
    if not names or len(names) == len(example.tensors):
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


def _labels(program: Program, trials: Trials) -> tuple[str, ...]:
    """The arguments that default to None and reach no weights, if they are named as labels or only add a scalar.

    An optional mask is not among them. It changes the results, so the file must take it.
    """
    example = program.example
    given, parameters = example.tree.join(example.tensors), example.signature.parameters

    def is_candidate(name: str) -> bool:
        if not isinstance(given[name], Tensor) or name not in parameters or parameters[name].default is not None:
            return False
        layers = [notes(node).layer for node in _reached(program, name) if node.op == "call_module"]
        return all(next(layer.parameters(), None) is None for layer in layers)

    def feeds_only_scalars(name: str) -> bool:
        others = [each for each in candidates if each != name]
        try:
            alone = trials.record(example.without(others)) if others else program
        except TraceError:
            alone = program
        (output,) = alone.graph.find_nodes(op="output")
        parts = [x.all_input_nodes if x.target is runtime.rebuild else [x] for x in output.all_input_nodes]
        return len(_reached(alone, name).intersection(itertools.chain(*parts))) <= trials.scalars(alone.example)

    candidates = list(filter(is_candidate, given))
    named = [name for name in candidates if re.search("label|target", name) and "mask" not in name]
    names = tuple(name for name in candidates if name in named or feeds_only_scalars(name))
    return names if named or (names and trials.scalars(example.without(names)) < trials.scalars(example)) else ()


def _reached(program: Program, name: str) -> set[fx.Node]:
    return dependents(node for node in input_nodes(program.graph) if notes(node).name == name)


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
