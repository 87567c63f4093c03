"""Operators that move, select or pad values."""

import itertools
from collections.abc import Sequence

import torch

from core.nn import QuantCat
from core_plugin_qonnx.importer.activations import as_value
from core_plugin_qonnx.importer.operators.call import Call, Operand, converts
from core_plugin_qonnx.importer.operators.windows import padded
from core_plugin_qonnx.importer.values import Value, apply, is_turned, permute, reshape, stored, to_first, to_last

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def transposed(x: Operand, dims: Sequence[int]) -> Operand:
    return permute(x, dims) if isinstance(x, Value) else x.moved(lambda each: each.permute(*dims))


def channels_first(x: Operand, rank: int) -> Operand:
    """An operand that broadcasts against a channels-last tensor of `rank`, for that tensor turned channels-first."""
    shape = (1,) * (rank - x.rank) + x.shape
    x = reshape(x, shape) if isinstance(x, Value) else x.moved(lambda each: each.reshape(shape))
    return transposed(x, to_first(rank))


@converts("Transpose")
def _transpose(call: Call) -> Value:
    return permute(call.value(), call.attribute("perm") or range(len(call.shape))[::-1])


@converts("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(call: Call) -> Value:
    call.option(1, "shape")  # raises unless it is a constant
    return reshape(call.value(), call.shape)


@converts("Concat")
def _concat(call: Call) -> Value:
    rank = len(call.shape)
    parts, axis = [x for x in call.inputs if x is not None and 0 not in x.shape], call.attribute("axis") % rank
    if not any(isinstance(x, Value) and is_turned(x) for x in parts):
        return _joined(parts, axis)
    return permute(_joined([channels_first(x, rank) for x in parts], to_last(rank)[axis]), to_last(rank))


def _joined(parts: Sequence[Operand], axis: int) -> Value:
    """A constant, such as a class token, is repeated for each sample."""
    values = [as_value(x) for x in parts]
    batched = next((x for x in values if x.batch is not None), None)
    if batched is not None and batched.batch is not None and (dim := batched.batch.axis) != axis:
        values = [x if x.batch or x.shape[dim] > 1 else apply("repeat_for_batch", x, batched, dim=dim) for x in values]
    return values[0] if len(values) == 1 else apply(QuantCat(axis), *values)


@converts("Split")
def _split(call: Call) -> list[Value]:
    call.option(1, "split")
    x, call.fixes_sizes = call.value(), True
    axis = call.attribute("axis", 0) % x.rank
    ends = itertools.accumulate((part.shape[axis] for part in call.expected), initial=0)
    return [apply("slice", x, dim=axis, bounds=bounds) for bounds in itertools.pairwise(ends)]


@converts("Slice")
def _slice(call: Call) -> Value:
    x, starts, ends, call.fixes_sizes = call.value(), call.option(1, "starts"), call.option(2, "ends"), True
    axes, steps = call.option(3, "axes") or range(len(starts)), call.option(4, "steps") or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        axis %= x.rank
        taken = range(x.shape[axis])[slice(*bounds)]
        if taken.step < 0:
            x = apply("index_select", x, stored(torch.tensor(taken)), dim=axis)
        elif len(taken) != x.shape[axis]:
            x = apply("slice", x, dim=axis, bounds=(taken.start, taken.stop, taken.step))
    return x


@converts("Gather")
def _gather(call: Call) -> Value:
    x, index, shape, call.fixes_sizes = call.value(), call.tensor(1, "index"), call.shape, True
    axis = call.attribute("axis", 0) % x.rank
    if not index.dim():
        return apply("select", x, dim=axis, index=int(index))
    return reshape(apply("index_select", x, stored(index.flatten().long() % x.shape[axis]), dim=axis), shape)


@converts("Expand")
def _expand(call: Call) -> Value:
    call.option(1, "shape")
    x, call.fixes_sizes = call.value(), True
    x = reshape(x, (1,) * (len(call.shape) - x.rank) + x.shape)
    sizes = tuple(-1 if old == new else new for old, new in zip(x.shape, call.shape, strict=True))
    return x if x.shape == call.shape else apply("expand", x, sizes=sizes)


@converts("Tile")
def _tile(call: Call) -> Value:
    return apply("repeat", call.value(), counts=tuple(call.option(1, "repeats")))


@converts("Pad")
def _pad(call: Call) -> Value:
    x, pads, mode = call.value(), call.option(1, "pads"), _PAD_MODES[call.attribute("mode", "constant")]
    axes = [axis % x.rank for axis in call.option(3, "axes") or range(x.rank)]
    by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    order: Sequence[int] = range(x.rank)
    if turned := is_turned(x) or (mode != "constant" and x.rank > 2 and any(by_axis.get(1, ()))):
        order = to_first(x.rank)
        x = permute(x, order)
    pairs = [by_axis.get(axis, (0, 0)) for axis in order]
    # torch pads the last dimensions, and in the other modes all spatial ones.
    most = x.rank - 1 if mode == "constant" else min(2, x.rank - 1)
    first = min(next((dim for dim, pair in enumerate(pairs) if any(pair)), most), most)
    fill = call.option(2, "value", 0.0) if mode == "constant" else 0.0
    before, after = zip(*pairs[first:], strict=True)
    y = padded(x, before, after, mode, float(torch.tensor(fill or 0.0)))
    return permute(y, to_last(y.rank)) if turned else y
