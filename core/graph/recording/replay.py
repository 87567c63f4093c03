"""Replays a trace against its model, on other values and at other batch sizes."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from core._torch import private
from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, quiet
from core.graph.notes import notes
from core.graph.recording.differences import first_difference, line_near, restore_size
from core.graph.recording.execution import Values, evaluate, input_nodes, prune
from core.graph.recording.trace import Trace, record
from core.graph.wrappers import guard
from core.tensor.quant_tensor import exact

# The batch sizes at which a branch on sizes must go as it went.
_GUARDED_SIZES = (*range(1, 1025), *[2**power + odd for power in range(11, 25) for odd in (0, 1)])
Dims = Collection[tuple[int, int]]
_SIZES = (2, 3, 1)  # at which a trace is replayed
LARGE_SIZE = 10_007
_MOST_SUSPECTS = 24
_PLAIN_PYTHON = "`forward` branches on the batch size, loops over the batch or hands its size to plain Python"


def checked_trace(model: nn.Module, example: Inputs, handled: tuple[type, ...] = ()) -> tuple[Trace, str | None]:
    """A trace that equals its model, without guards, and why it holds at the example's batch size alone, if so."""
    trace = record(model, example, handled)
    replays = _Replays(trace, handled)
    replays.require(example)
    obstacle = replays.batch_obstacle()
    if obstacle is not None or example.batch_size >= max(_SIZES):  # else the batch sizes brought other values
        replays.require(scrambled(example))
    prune(trace.graph)
    return trace, obstacle


def unrepeatable(name: str, graph: fx.Graph, again: fx.Graph) -> TraceError:
    """The error for a graph that does not replay. `again` is a second recording."""
    node = first_difference(graph, again)
    return TraceError(
        f"a second run differs from the recorded one{'' if node is None else f' ({line_near(node)})'}. The model draws "
        "random numbers in eval mode, keeps state between calls, depends on autocast or the gradient mode, or computes "
        "outside torch, as in a scripted function or a native extension.",
        "Make `forward` a pure function of its inputs, in ordinary torch calls.",
        name,
    )


def scrambled(inputs: Inputs) -> Inputs:
    """Other values, within the same ranges."""
    generator = torch.Generator().manual_seed(0)
    return inputs.replace([uniform_like(x, *value_range(x), generator) for x in inputs.tensors])


def value_range(x: Tensor) -> tuple[float, float]:
    """The range of `x`. That of a constant float tensor, such as a dummy of zeros, is widened."""
    finite = x[x.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    return (low - 1, high + 1) if low == high and x.is_floating_point() else (low, high)


def uniform_like(x: Tensor, low: float, high: float, generator: torch.Generator) -> Tensor:
    if x.is_floating_point():
        return (low + (high - low) * torch.rand(x.shape, generator=generator, dtype=torch.float64)).to(x.dtype)
    return torch.randint(int(low), int(high) + 1, x.shape, generator=generator).to(x.dtype)


class _Replays:
    """Holds a trace against its model. At each batch size, it notes the nodes' ranks and the sizes that they read."""

    def __init__(self, trace: Trace, handled: tuple[type, ...]) -> None:
        self._trace, self._handled = trace, handled
        self._seen: dict[int, Values] = {}

    def require(self, inputs: Inputs) -> None:
        trace = self._trace
        try:
            expected = trace.run_model(inputs)
        except (RuntimeError, IndexError, ValueError):  # the model is particular about its inputs
            return
        if not self._holds(inputs, expected):
            again = record(trace.model, inputs, self._handled).graph
            raise unrepeatable(type(trace.model).__name__, trace.graph, again)

    def batch_obstacle(self) -> str | None:
        """Why the trace holds at the example's batch size alone, or None."""
        trace, example = self._trace, self._trace.example
        if not any(example.batched):
            return "no input has a batch dimension"
        cases: list[tuple[Inputs, list[Tensor]]] = []
        for size in (size for size in _SIZES if size not in self._seen):
            inputs = scrambled(example.take(size)) if example.batch_size < size else example.take(size)
            try:
                cases.append((inputs, trace.run_model(inputs)))
            except Exception:
                if size > 1:
                    return f"the model fails on a batch of {size}"
        if not trace.reads_sizes:  # the model makes the same calls at every size, so one larger batch will do
            cases = cases[:1] + [case for case in cases[1:] if case[0].batch_size == 1]
        if not all(self._holds(*case) for case in cases):
            inputs, source = cases[0][0], input_nodes(trace.graph)[example.batched.index(True)]
            other = record(trace.model, inputs, self._handled).graph
            restore_size(trace.graph, other, source, 0, (example.batch_size, inputs.batch_size))
            if not all(self._holds(*case) for case in (*cases, (example, trace.run_model(example)))):
                return _PLAIN_PYTHON
        for node in trace.graph.nodes:
            if len({seen[node].rank for seen in self._seen.values() if isinstance(seen.get(node), _Ranked)}) > 1:
                return f"the rank of `{notes(node).name}` depends on the batch size ({notes(node).line})"
        for node in trace.graph.find_nodes(op="call_function", target=guard):
            if not _always_holds(node, self._seen[2], self._seen[3]):
                return f"`forward` branches on the batch size ({notes(node).line})"
        return _PLAIN_PYTHON if trace.reads_sizes and self._differs_on_a_large_batch() else None

    def _holds(self, inputs: Inputs, expected: list[Tensor]) -> bool:
        seen = self._seen[inputs.batch_size] = {}

        def noting(node: fx.Node, values: Values) -> Any:
            value = evaluate(node, values)
            if isinstance(exact(value), Tensor) or notes(node).is_size:
                seen[node] = value if notes(node).is_size else _Ranked(value.dim())
            return value

        return self._trace.replays(inputs, expected, noting)

    def _differs_on_a_large_batch(self) -> bool:
        """`len(x) == 64` and `range(0, n, 64)` leave no guard, so it records a small and larger batches of no data."""
        model, example = without_hooks(self._trace.model), self._trace.example
        at = functools.partial(outline, lambda x: record(model, x, self._handled).graph, example, example.batch_dims)
        small = at(2)
        larger = ((size, at(size)) for size in (LARGE_SIZE, *suspects(self._trace.suspect_sizes)) if small is not None)
        return any(small and graph and first_difference(small, graph, (2, size)) for size, graph in larger)


def suspects(sizes: Collection[int]) -> list[int]:
    """Those to try: the smallest, since a batch is seldom as large as a layer."""
    return sorted(sizes)[:_MOST_SUSPECTS]


class _Ranked(NamedTuple):
    rank: int


def without_hooks(model: nn.Module) -> nn.Module:
    """A copy for `outline`. The user's hooks must not be handed tensors without data."""
    model = eval_copy(model, shares_weights=True)
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._forward_hooks.clear()
            module._forward_pre_hooks.clear()
    return model


def outline(recording: Callable[[Inputs], fx.Graph], example: Inputs, dims: Dims, size: int) -> fx.Graph | None:
    """The graph for inputs without data, in which each of `dims`, an input's index and its dimension, has this size.

    None if the model needs real data or refuses the size, which says nothing against a trace.
    """
    shapes = [[size if (i, d) in dims else n for d, n in enumerate(x.shape)] for i, x in enumerate(example.tensors)]
    pairs = zip(example.tensors, shapes, strict=True)
    return outline_at(recording, example.replace([x.new_empty(shape, device="meta") for x, shape in pairs]))


def outline_at(recording: Callable[[Inputs], fx.Graph], like: Inputs) -> fx.Graph | None:
    """The same, for the shapes of `like`."""
    with private("FakeTensorMode")(allow_non_fake_inputs=True):
        tensors = [torch.empty(x.shape, dtype=x.dtype) for x in like.tensors]
    with contextlib.suppress(Exception), quiet("torch._subclasses"):
        return recording(like.replace(tensors))
    return None


def _always_holds(check: fx.Node, at_two: Values, at_three: Values) -> bool:
    """Evaluates a guard at many batch sizes, taking each tensor's sizes as linear in the batch size."""

    def is_static(x: Any) -> bool:
        if not isinstance(x, fx.Node):
            return True
        return bool(at_two[x] == at_three[x]) if notes(x).is_size else all(map(is_static, x.args))

    def at(x: Any, size: int) -> Any:
        if not isinstance(x, fx.Node):
            return x
        if notes(x).is_size:
            return at_two[x] + (at_three[x] - at_two[x]) * (size - 2)
        assert callable(x.target)
        return x.target(*[at(operand, size) for operand in x.args])

    try:
        return all(at(check, size) for size in ((2,) if is_static(check) else _GUARDED_SIZES))
    except ArithmeticError:
        return False
