"""Replays a trace against its model, on other values and at other batch sizes."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, quiet
from core.graph.recording.differences import first_difference, line_near, restore_size
from core.graph.recording.execution import Values, execute, input_nodes, prune
from core.graph.recording.trace import Trace, record
from core.graph.wrappers import guard
from core.tensor.quant_tensor import exact

# The batch sizes at which a branch on sizes must go as it went.
_GUARDED_SIZES = (*range(1, 1025), *[2**power + odd for power in range(11, 25) for odd in (0, 1)])
LARGE_SIZE = 10_007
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
            raise unrepeatable(type(model).__name__, trace.graph, record(model, inputs, handled).graph)
    obstacle = _batch_obstacle(trace, handled)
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
        size = 2 + (example.batch_size == 2)
        other, source = record(trace.model, expected[size][0], handled), input_nodes(trace.graph)
        restore_size(trace.graph, other.graph, source[example.batched.index(True)], 0, (example.batch_size, size))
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
    model, example = without_hooks(trace.model), trace.example
    dims = [(index, 0) for index, flag in enumerate(example.batched) if flag]
    try:
        with quiet("torch._subclasses"):
            small, large = (record(model, x, handled).graph for x in outlines(example, dims, (2, LARGE_SIZE)))
    except Exception:  # the model needs real data, or refuses so large a batch: that says nothing against the trace
        return False
    return first_difference(small, large, (2, LARGE_SIZE)) is not None


def without_hooks(model: nn.Module) -> nn.Module:
    """A copy for `outlines`, which the user's hooks must not be handed."""
    model = eval_copy(model)
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._forward_hooks.clear()
            module._forward_pre_hooks.clear()
    return model


def outlines(example: Inputs, dims: Collection[tuple[int, int]], sizes: Iterable[int]) -> Iterator[Inputs]:
    """Inputs without data. `dims` holds the index of a tensor and its dimension, and those get each of the sizes."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for size in sizes:
        shapes = [[size if (i, d) in dims else n for d, n in enumerate(x.shape)] for i, x in enumerate(example.tensors)]
        with mode:
            tensors = [torch.empty(shape, dtype=x.dtype) for shape, x in zip(shapes, example.tensors, strict=True)]
        yield example.replace(tensors)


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
