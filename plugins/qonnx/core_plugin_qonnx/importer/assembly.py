"""Turns the values that the outputs need into a module."""

import collections
import re
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from core.nn import QuantLayer, TruncQuantAccumulator, WeightedLayer
from core_plugin_qonnx.importer.model import ImportedGraph, ImportedModel, Step
from core_plugin_qonnx.importer.values import Value

# Checkpoints hold the names that come from these. Other layers are named after their classes.
_NAMES = {"identity": "quant", "batchnorm": "norm", "eltwiseadd": "add", "truncaccumulator": "trunc"}


def assemble(inputs: Sequence[Value], outputs: Sequence[Value], fixes_sizes: bool) -> ImportedGraph:
    values = [value for value in _upstream(outputs, lambda value: True) if value not in inputs]
    _hand_on_needed_grids(values)
    places = {value: place for place, value in enumerate([*inputs, *values])}
    names, steps = _names(values), list[Step]()
    for value in values:
        operands = tuple(places[x] for x in value.inputs)
        if isinstance(value.target, nn.Module | Tensor):
            kind = "layer" if isinstance(value.target, nn.Module) else "tensor"
            steps.append((kind, names[id(value.target)], operands, {}))
        elif shape := _as_reshape(value):
            steps.append(("function", "reshape", operands, {"shape": shape}))
        else:
            kind = "function" if isinstance(value.target, str) else "number"
            steps.append((kind, value.target, operands, value.options))
    model = (ImportedModel if len(inputs) == 1 else ImportedGraph)(
        steps,
        [places[value] for value in outputs],
        [value.shape for value in inputs],
        fixes_sizes=fixes_sizes or any(step[:2] == ("function", "reshape") for step in steps),
        runs_in_parts=any(value.mixes for value in outputs),
    )
    for value in values:
        if isinstance(value.target, nn.Module | nn.Parameter):
            setattr(model, names[id(value.target)], value.target)
        elif isinstance(value.target, Tensor):
            model.register_buffer(names[id(value.target)], value.target)
    examples = tuple(value.tensor for value in inputs)
    model.example_input_array = examples[0] if len(examples) == 1 else examples
    return model.eval()


def _upstream(ends: Sequence[Value], passes: Callable[[Value], bool]) -> list[Value]:
    """`ends` and what they come from, in order. It looks no further back from a value that does not pass."""
    found, waiting = set[Value](), list(ends)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.inputs if passes(value) else ()
    return sorted(found, key=lambda value: value.serial)


def _hand_on_needed_grids(values: Sequence[Value]) -> None:
    """Only the layers that lead to a quantized bias or a `Trunc` return QuantTensors."""
    readers = [
        value.inputs[0]
        for value in values
        if isinstance(value.target, TruncQuantAccumulator)
        or (isinstance(value.target, WeightedLayer) and value.target.bias_quant is not None)
    ]
    needed = set(_upstream(readers, lambda x: x.grid is not None and getattr(x.target, "act_quant", None) is None))
    for value in values:
        if isinstance(value.target, QuantLayer):
            value.target.return_quant_tensor = value in needed


def _names(values: Sequence[Value]) -> dict[int, str]:
    """By the `id` of each layer and tensor: its kind and a count, such as `conv2`."""
    names, counts = dict[int, str](), collections.Counter[str]()
    for target in (value.target for value in values):
        if isinstance(target, nn.Module | Tensor) and id(target) not in names:
            kind = "constant" if type(target) is Tensor else re.sub(r"Quant|\dd$", "", type(target).__name__).lower()
            kind = _NAMES.get(kind, kind)
            counts[kind] += 1
            names[id(target)] = f"{kind}{counts[kind]}"
    return names


def _as_reshape(value: Value) -> tuple[int, ...] | None:
    """The shape for a permute that moves only dimensions of size 1. More targets take a reshape."""
    if not value.is_from("permute") or value.batch is None or value.batch.axis or value.options["dims"][0]:
        return None
    moved = [dim for dim in value.options["dims"] if value.inputs[0].shape[dim] > 1]
    return (-1, *value.shape[1:]) if moved == sorted(moved) else None
