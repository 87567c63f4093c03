"""Cuts calibration data into small batches, and holds some of it out."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch import nn

from core.graph.inputs import Inputs
from core.nn import QuantLayer
from core.nn.bypass import Bypass
from core.ptq.batches import running
from core.ptq.outputs import float_tensors

_BATCH_VALUES = 40 << 20  # activations of one small batch, in all layers together
_FEW_HELD, _MOST_HELD = 8, 64


@attrs.frozen
class Split:
    """The samples in small batches, in a seeded random order.

    Attributes:
        fit: Those that the methods learn from.
        held: Those that only tell whether a method has helped.
        values: How many activations the first sample gives.
        variations: How many to make of each sample in `fit`.
    """

    fit: list[Inputs]
    held: list[Inputs]
    values: int
    variations: int = 0


def split(model: nn.Module, batches: Sequence[Inputs], holds_out: bool = True) -> Split:
    """A quarter of a few samples is held out, and an eighth of many. A model that needs whole batches gets them."""
    with Bypass(model).of_all():
        values = _values_of_a_sample(model, batches)
        parts = _parts(batches, holds_out, max(_BATCH_VALUES // values, 1))
        if not _runs_on(model, [part for part, _ in parts]):
            for index, inputs in enumerate(batches):
                with running(model, inputs, index):
                    inputs.cloned().call(model)
            parts = list(zip(batches, map(bool, _held_counts([1] * len(batches), holds_out)), strict=True))
    random.Random(0).shuffle(parts)
    return Split([x for x, is_held in parts if not is_held], [x for x, is_held in parts if is_held], values)


def in_small_batches(model: nn.Module, stream: Iterable[Inputs]) -> Iterator[Inputs]:
    for inputs in stream:
        yield from split(model, [inputs], holds_out=False).fit


def first_samples(model: nn.Module, stream: Iterable[Inputs], samples: int) -> list[Inputs]:
    """In small batches. It reads no further than it must."""
    kept: list[Inputs] = []
    for inputs in stream:
        wanted = samples - count_of(kept)
        with Bypass(model).of_all():
            can_be_cut = inputs.batch_size > wanted and _runs_on(model, [inputs])
        kept.append((_rows(inputs, slice(wanted)) if can_be_cut else inputs).cloned())
        if count_of(kept) >= samples:
            break
    return split(model, kept, holds_out=False).fit


def count_of(batches: Sequence[Inputs]) -> int:
    return sum(inputs.batch_size for inputs in batches)


def first_of(batches: Sequence[Inputs], samples: int) -> list[Inputs]:
    """The fewest batches that hold so many samples, or else all."""
    before = itertools.accumulate((inputs.batch_size for inputs in batches), initial=0)
    return [inputs for inputs, count in zip(batches, before, strict=False) if count < samples]


def _held_counts(sizes: Sequence[int], holds_out: bool) -> list[int]:
    """For each batch, spread evenly."""
    total = sum(sizes)
    held = min(max(total // 8, _FEW_HELD), _MOST_HELD, math.ceil(total / 4), total - 1) if holds_out else 0
    ends = [end * held // total for end in itertools.accumulate(sizes, initial=0)]
    return [b - a for a, b in itertools.pairwise(ends)]


def _parts(batches: Sequence[Inputs], holds_out: bool, size: int) -> list[tuple[Inputs, bool]]:
    counts = _held_counts([inputs.batch_size for inputs in batches], holds_out)
    return [
        (part, is_held)
        for inputs, held in zip(batches, counts, strict=True)
        for span, is_held in (((0, inputs.batch_size - held), False), ((inputs.batch_size - held, None), True))
        for part in _cut(_rows(inputs, slice(*span)), size)
    ]


def _cut(inputs: Inputs, size: int) -> Iterator[Inputs]:
    """Into parts of about equal size."""
    total = inputs.batch_size
    count = math.ceil(total / size)
    return (_rows(inputs, slice(at * total // count, (at + 1) * total // count)) for at in range(count))


def _rows(inputs: Inputs, rows: slice) -> Inputs:
    return inputs.replace([x[rows] if flag else x for x, flag in zip(inputs.tensors, inputs.batched, strict=True)])


def _runs_on(model: nn.Module, parts: Sequence[Inputs]) -> bool:
    heads = (_rows(part, slice(2)) for part in parts)
    forms = {(x.tree.names, repr(x.tree.constants), *[(y.shape, y.dtype) for y in x.tensors]): x for x in heads}
    try:
        for inputs in forms.values():
            inputs.cloned().call(model)
    except Exception:
        return False
    return True


def _values_of_a_sample(model: nn.Module, batches: Sequence[Inputs]) -> int:
    counts: list[int] = []

    def note(layer: nn.Module, args: Any, result: Any) -> None:
        counts.extend(y.numel() for y in float_tensors(result))

    head = _rows(batches[0], slice(2))
    with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):  # `_runs_on` then fails too
        for layer in (each for each in model.modules() if isinstance(each, QuantLayer)):
            hooks.enter_context(layer.register_forward_hook(note))
        head.cloned().call(model)
    return max(sum(counts) // head.batch_size, 1)
