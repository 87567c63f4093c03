"""Tries a recording at other input sizes, and mends or guards it wherever a size was baked in."""

import contextlib
import functools
from collections import defaultdict

import torch
from torch import fx

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.isolation import quiet
from core.graph.recording.differences import first_difference, line_near, restore_size
from core.graph.recording.execution import input_nodes
from core.graph.recording.replay import LARGE_SIZE, outlines, scrambled, without_hooks
from core.graph.trainable.program import Program
from core.graph.trainable.trials import Bench, Outcome
from core.graph.wrappers import guard

Dims = tuple[tuple[int, int], ...]  # dimensions that change together, each as the index of an input and its axis

_GROWTH = 32  # a size so many times larger is tried where the model refuses a huge one


def generalize(program: Program, bench: Bench) -> None:
    """Afterwards, the program equals the model or raises at each size that was tried."""
    example = program.example
    batch = tuple((index, 0) for index, flag in enumerate(example.batched) if flag)
    outliner = _Outliner(bench, example)
    settled: set[tuple[int, int]] = set()
    for dims in [batch] * bool(batch) + _other_dims(example, batch) * program.reads_sizes:
        if settled.issuperset(dims):
            continue
        size = example.tensors[dims[0][0]].size(dims[0][1])
        sizes = [n for n in (3, 2) if n != size] if dims == batch else [2 * size, size + 1]
        tried = [_try_size(program, bench, dims, n) for n in sizes[: 1 + program.reads_sizes]]
        line = next((each for each in tried if isinstance(each, str)), None)
        if line is None and program.reads_sizes and dims == batch and size > 1:
            _waive_guards_at_one(program, bench)
            line = found if isinstance(found := _try_size(program, bench, dims, 1), str) else None
        if line is None and program.reads_sizes and set(tried) != {Outcome.GUARDED}:
            line = outliner.baked_line(program, dims, [max(LARGE_SIZE, 2 * size), size * _GROWTH])
        if line is not None:
            program.fixed_sizes.update(dict.fromkeys(dims, line))
        if set(tried) != {Outcome.REFUSED}:
            settled.update(dims)


def _other_dims(example: Inputs, batch: Dims) -> list[Dims]:
    """Equal sizes change together: at one axis of several inputs, as ids and a mask do, and then at all axes."""
    by_axis, by_size = defaultdict(list), defaultdict(list)
    for index, tensor in enumerate(example.tensors):
        for dim, size in enumerate(tensor.shape):
            if size and (index, dim) not in batch:
                by_axis[dim, size].append((index, dim))
                by_size[size].append((index, dim))
    return list(dict.fromkeys(map(tuple, (*by_axis.values(), *by_size.values()))))


def resized(example: Inputs, dims: Dims, size: int) -> Inputs:
    tensors = list(example.tensors)
    for index, dim in dims:
        tensors[index] = tensors[index].index_select(dim, torch.arange(size) % tensors[index].size(dim))
    return scrambled(example.replace(tensors))


def _try_size(program: Program, bench: Bench, dims: Dims, size: int) -> Outcome | str:
    """The outcome at this size or, if the program differs there and cannot be mended, the line that is to blame."""
    (index, dim), example = dims[0], program.example
    inputs = resized(example, dims, size)
    if (outcome := bench.compare(program, inputs)) is not Outcome.DIFFERS:
        return outcome
    try:
        other = bench.record(inputs).graph
    except TraceError as error:
        return f"at size {size}, {error.cause.rstrip('.')}"
    node, source = first_difference(program.graph, other), input_nodes(program.graph)[index]
    restore_size(program.graph, other, source, dim, (example.tensors[index].size(dim), size))
    if (outcome := bench.compare(program, inputs)) is not Outcome.DIFFERS:
        return outcome
    return line_near(first_difference(program.graph, other) or node or program.graph.output_node())


class _Outliner:
    """`len(x) > 64` and `range(0, n, 64)` leave no guard, and show only at a size that would be slow to run.

    So the model is recorded there on shapes without data.
    """

    def __init__(self, bench: Bench, example: Inputs) -> None:
        self._original, self._example = bench, example

    def baked_line(self, program: Program, dims: Dims, far_sizes: list[int]) -> str | None:
        """At the first of the sizes that the model takes."""
        size = self._example.tensors[dims[0][0]].size(dims[0][1])
        is_restored = any(node.meta.get("restored") == dims[0][1] for node in program.graph.nodes)
        # The model may need real data, or refuse the size. That says nothing against the recording.
        for large in far_sizes:
            with contextlib.suppress(Exception), quiet("torch._subclasses"):
                far = self._record(dims, large)
                node = first_difference(self._near, far, (size, large) if is_restored else None)
                return None if node is None else line_near(node)
        return None

    def _record(self, dims: Dims, size: int) -> fx.Graph:
        return self._bench.record(*outlines(self._example, dims, [size])).graph

    @functools.cached_property
    def _near(self) -> fx.Graph:
        return self._record((), 0)

    @functools.cached_property
    def _bench(self) -> Bench:
        return Bench(without_hooks(self._original.model), self._original.name, self._original.modes)


def _waive_guards_at_one(program: Program, bench: Bench) -> None:
    """Code often skips an `expand` for a single sample. A guard whose two ways give the same there need not raise."""
    single = program.example.take(1)
    cases, guards = (single, scrambled(single)), program.graph.find_nodes(op="call_function", target=guard)
    while guards and (outcome := bench.compare(program, *cases)) is not Outcome.EQUAL:
        failed = [node for node in guards if f"({node.meta['line']})" in bench.last_guard and "waived" not in node.meta]
        if outcome is not Outcome.GUARDED or not failed:
            for node in guards:
                node.meta.pop("waived", None)
            return
        for node in failed:
            node.meta["waived"] = True
