"""Replays a trace against its model, on other values and at other batch sizes."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.errors import TraceError
from core.graph.execution import Values, execute, input_nodes, prune
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, quiet
from core.graph.tracer import Trace, record
from core.graph.wrappers import guard
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact

# The batch sizes at which a branch on sizes must go as it went.
_GUARDED_SIZES = (*range(1, 1025), *[2**power + odd for power in range(11, 25) for odd in (0, 1)])
_LARGE_BATCH = 10_007
_PLAIN_PYTHON = "`forward` branches on the batch size, loops over the batch or hands its size to plain Python"


def checked_trace(model: nn.Module, example: Inputs, handled: tuple[type, ...] = ()) -> tuple[Trace, str | None]:
    """A trace that equals its model, without guards, and why it holds at the example's batch size alone, if so."""
    trace = record(model, example, handled)
    for inputs in (example, scrambled(example)):
        try:
            expected = trace.run_model(inputs)
        except (RuntimeError, IndexError, ValueError):  # the model is particular about its inputs
            continue
        if not trace.replays(inputs, expected):
            raise TraceError(
                "a second run differs from the recorded one. The model draws random numbers in eval mode, keeps state "
                "between calls, or computes outside torch, as in a scripted function or a native extension.",
                "Make `forward` in eval mode a pure function of its inputs, in ordinary torch calls.",
                type(model).__name__,
            )
    obstacle = _batch_obstacle(trace, handled)
    prune(trace.graph)
    return trace, obstacle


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


def _batch_obstacle(trace: Trace, handled: tuple[type, ...]) -> str | None:
    example = trace.example
    if not any(example.batched):
        return "no input has a batch dimension"
    expected: dict[int, tuple[Inputs, list[Tensor]]] = {}
    for size in (2, 3, 1):
        inputs = scrambled(example.take(size)) if example.batch_size < size else example.take(size)
        try:
            expected[size] = inputs, trace.run_model(inputs)
        except Exception:
            if size > 1:
                return f"the model fails on a batch of {size}"
    if not all(trace.replays(*pair) for pair in expected.values()):
        _restore_batch_size(trace, record(trace.model, expected[2 + (example.batch_size == 2)][0], handled))
        if not all(trace.replays(*pair) for pair in expected.values()):
            return _PLAIN_PYTHON
    runs = {size: execute(trace.graph, inputs.tensors) for size, (inputs, _) in expected.items()}
    for node, value in runs[2].items():
        if isinstance(exact(value), Tensor) and any(run[node].dim() != value.dim() for run in runs.values()):
            return f"the rank of `{node.meta['name']}` depends on the batch size ({node.meta['line']})"
    for node in trace.graph.find_nodes(op="call_function", target=guard):
        if not _always_holds(node, runs[2], runs[3]):
            return f"`forward` branches on the batch size ({node.meta['line']})"
    return _PLAIN_PYTHON if _differs_on_a_large_batch(trace, handled) else None


def _differs_on_a_large_batch(trace: Trace, handled: tuple[type, ...]) -> bool:
    """`len(x) > 64` and `range(0, n, 64)` leave no guard. Records a small and a large batch of shapes without data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    model, example, mode = eval_copy(trace.model), trace.example, FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():  # the user's hooks must not be handed such tensors
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()

    def nodes_at(size: int) -> list[fx.Node]:
        pairs = zip(example.tensors, example.batched, strict=True)
        with mode:
            shapes = [torch.empty((size, *x.shape[1:]) if flag else x.shape, dtype=x.dtype) for x, flag in pairs]
        return list(record(model, example.replace(shapes), handled).graph.nodes)

    try:
        with quiet("torch._subclasses"):
            small, large = nodes_at(2), nodes_at(_LARGE_BATCH)
    except Exception:  # the model needs real data, or refuses so large a batch: that says nothing against the trace
        return False
    if [node.name for node in small] != [node.name for node in large]:
        return True
    numbers = [
        [x for node in nodes for x in leaves((node.args, node.kwargs)) if _is_number(x)] for nodes in (small, large)
    ]
    return any(a != b and a * _LARGE_BATCH != b * 2 for a, b in itertools.zip_longest(*numbers, fillvalue=math.inf))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _always_holds(check: fx.Node, at_two: Values, at_three: Values) -> bool:
    """Evaluates a guard at many batch sizes, taking each tensor's sizes as linear in the batch size."""

    def is_static(x: Any) -> bool:
        if not isinstance(x, fx.Node):
            return True
        return bool(at_two[x] == at_three[x]) if x.meta.get("is_size") else all(map(is_static, x.args))

    def at(x: Any, size: int) -> Any:
        if not isinstance(x, fx.Node):
            return x
        if x.meta.get("is_size"):
            return at_two[x] + (at_three[x] - at_two[x]) * (size - 2)
        assert callable(x.target)
        return x.target(*[at(operand, size) for operand in x.args])

    try:
        return all(at(check, size) for size in ((2,) if is_static(check) else _GUARDED_SIZES))
    except ArithmeticError:
        return False


def _restore_batch_size(trace: Trace, other: Trace) -> None:
    """`len(x)` gives a plain int. Where two traces differ by a multiple of the batch size, read it from the input."""
    graph, size, other_size = trace.graph, trace.example.batch_size, other.example.batch_size
    if [node.name for node in graph.nodes] != [node.name for node in other.graph.nodes]:
        return
    source = input_nodes(graph)[trace.example.batched.index(True)]
    for node, twin in zip(list(graph.nodes), other.graph.nodes, strict=True):
        theirs = leaves((twin.args, twin.kwargs))
        if len(theirs) != len(leaves((node.args, node.kwargs))):
            return

        def restore(value: Any, theirs: list[Any] = theirs) -> Any:
            counterpart = theirs.pop(0)
            if type(value) is not int or value == 0 or value % size or counterpart != value // size * other_size:
                return value
            batch = graph.call_function(Tensor.size, (source, 0))
            batch.meta["is_size"] = True
            return batch if value == size else graph.call_function(operator.mul, (batch, value // size))

        with graph.inserting_before(node):
            node.args, node.kwargs = map_leaves(restore, (node.args, node.kwargs))
