"""Tries a recording at other input sizes, and mends or guards it wherever a size was baked in."""

import functools
from collections import defaultdict

import torch
from torch import fx

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.notes import notes
from core.graph.recording.differences import first_difference, line_near, restore_size
from core.graph.recording.execution import input_nodes
from core.graph.recording.replay import LARGE_SIZE, outline, scrambled, suspects, without_hooks
from core.graph.trainable.program import Program
from core.graph.trainable.trials import Outcome, Trials
from core.graph.wrappers import guard

Dims = tuple[tuple[int, int], ...]  # dimensions that change together, each as the index of an input and its axis

_GROWTH = 32  # a size so many times larger is tried where the model refuses a huge one


def generalize(program: Program, trials: Trials) -> None:
    """Afterwards, the program equals the model or raises at each size that was tried."""
    example = program.example
    batch = example.batch_dims
    outliner = _Outliner(trials, example)
    settled: set[tuple[int, int]] = set()
    for dims in ([batch] if batch else []) + (_other_dims(example, batch) if program.reads_sizes else []):
        if settled.issuperset(dims):
            continue
        size = example.tensors[dims[0][0]].size(dims[0][1])
        sizes = [n for n in (3, 2) if n != size] if dims == batch else [2 * size, size + 1]
        tried = [_try_size(program, trials, dims, n) for n in sizes[: 1 + program.reads_sizes]]
        line = next((each for each in tried if isinstance(each, str)), None)
        if line is None and program.reads_sizes and dims == batch and size > 1:
            _waive_guards_at_one(program, trials)
            line = found if isinstance(found := _try_size(program, trials, dims, 1), str) else None
        if line is None and program.reads_sizes and set(tried) != {Outcome.GUARDED}:
            line = outliner.baked_line(program, dims, [max(LARGE_SIZE, 2 * size), size * _GROWTH])
        for suspect in suspects(program.suspect_sizes - {size}) if dims == batch else ():
            line = line or outliner.baked_line(program, dims, [suspect])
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


def _try_size(program: Program, trials: Trials, dims: Dims, size: int) -> Outcome | str:
    """The outcome at this size or, if the program differs there and cannot be mended, the line that is to blame."""
    (index, dim), example = dims[0], program.example
    inputs = resized(example, dims, size)
    if (outcome := trials.compare(program, inputs)) is not Outcome.DIFFERS:
        return outcome
    try:
        other = trials.record(inputs).graph
    except TraceError as error:
        return f"at size {size}, {error.cause.rstrip('.')}"
    node, source = first_difference(program.graph, other), input_nodes(program.graph)[index]
    restore_size(program.graph, other, source, dim, (example.tensors[index].size(dim), size))
    if (outcome := trials.compare(program, inputs)) is not Outcome.DIFFERS:
        return outcome
    return line_near(first_difference(program.graph, other) or node or program.graph.output_node())


class _Outliner:
    """`len(x) > 64` and `range(0, n, 64)` leave no guard, and show only at a size that would be slow to run.

    So the model is recorded there on shapes without data.
    """

    def __init__(self, trials: Trials, example: Inputs) -> None:
        self._original, self._example = trials, example

    def baked_line(self, program: Program, dims: Dims, far_sizes: list[int]) -> str | None:
        """The line that makes the recording differ at the first of the sizes that the model takes, or None."""
        size = self._example.tensors[dims[0][0]].size(dims[0][1])
        is_restored = any(notes(node).restored_dim == dims[0][1] for node in program.graph.nodes)
        for large in far_sizes:
            if (far := self._record(dims, large)) is not None and self._near is not None:
                node = first_difference(self._near, far, (size, large) if is_restored else None)
                return None if node is None else line_near(node)
        return None

    def _record(self, dims: Dims, size: int) -> fx.Graph | None:
        return outline(lambda inputs: self._trials.record(inputs).graph, self._example, dims, size)

    @functools.cached_property
    def _near(self) -> fx.Graph | None:
        return self._record((), 0)

    @functools.cached_property
    def _trials(self) -> Trials:
        trials = self._original
        return Trials(without_hooks(trials.model), trials.originals, trials.name, trials.modes)


def _waive_guards_at_one(program: Program, trials: Trials) -> None:
    """Code often skips an `expand` for a single sample. A guard whose two ways give the same there need not raise."""
    single = program.example.take(1)
    cases, guards = (single, scrambled(single)), program.graph.find_nodes(op="call_function", target=guard)
    while guards and (outcome := trials.compare(program, *cases)) is not Outcome.EQUAL:
        failed = [node for node in guards if f"({notes(node).line})" in trials.last_guard and not notes(node).is_waived]
        if outcome is not Outcome.GUARDED or not failed:
            for node in guards:
                notes(node).is_waived = False
            return
        for node in failed:
            notes(node).is_waived = True
