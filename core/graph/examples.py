"""Finds an example for a model that was given none."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.graph.inputs import Inputs, example_call, unwrap
from core.graph.replay import uniform_like, value_range
from core.nn import QuantLayer

_HINT = "_core_input_hint"


@attrs.frozen
class Example:
    inputs: Inputs
    origin: str  # for the verification report
    guess: str | None = None  # why its shape may not be the one that the user means


def remember_inputs(model: nn.Module, inputs: Inputs) -> None:
    """Notes the shapes, types and ranges of `inputs` on the model, in plain Python values, and none of the data."""
    described = [{_HINT: (tuple(x.shape), x.dtype, *value_range(x))} for x in inputs.tensors]
    if all(isinstance(constant, bool | int | float | str | None) for constant in inputs.tree.constants):
        vars(unwrap(model))[_HINT] = inputs.as_call(described)


def find_example(model: nn.Module, trial: Callable[[], contextlib.AbstractContextManager[Any]]) -> Example:
    """The first source that fits. `model` is a copy, and `trial` lets it run even if it is not calibrated."""
    shapes = {layer: layer._input_shape for layer in model.modules() if isinstance(layer, QuantLayer)}
    hint, declared = vars(model).get(_HINT), getattr(model, "example_input_array", None)
    if hint is not None and (tried := _try(model, _invent(hint), trial)):
        return Example(tried[0], "an input shaped like the calibration data")
    if declared is not None and (tried := _try(model, example_call(declared), trial)):
        return Example(tried[0], "example_input_array")
    for shape in dict.fromkeys(shape for shape in shapes.values() if shape is not None):
        example = _invent({_HINT: (tuple(max(size, 1) for size in shape), torch.float32, -1.0, 1.0)})
        if tried := _try(model, example_call(example), trial):
            inputs, calls = tried
            if calls and shapes[calls[0][0]] == shape:
                first, is_direct = calls[0]
                is_sure = is_direct and sum(layer is first for layer, _ in calls) == 1
                guess = (
                    f"its first quantized layer last received the shape {tuple(shape)}, and the file takes that shape"
                )
                return Example(inputs, "an input shaped like the last one", None if is_sure else guess)
    raise ConfigError(
        "the shape of its input is not known.",
        "Pass `example=`: a tensor, a tuple of arguments or a dict of keywords.",
        type(model).__name__,
    )


def _try(
    model: nn.Module, call: Any, trial: Callable[[], contextlib.AbstractContextManager[Any]]
) -> tuple[Inputs, list[tuple[QuantLayer, bool]]] | None:
    """If the model runs on `call`: the quantized layers that ran, and whether each got the model's input as it was."""
    try:
        inputs = Inputs.bind(model, *call).to("cpu")
        given = inputs.cloned()
        with _watching(model, given.tensors[0]) as calls, trial():
            given.call(model)
    except Exception:
        return None
    return inputs, calls


@contextlib.contextmanager
def _watching(model: nn.Module, given: Tensor) -> Iterator[list[tuple[QuantLayer, bool]]]:
    calls: list[tuple[QuantLayer, bool]] = []

    def note(layer: QuantLayer, _: nn.Module, args: tuple[Any, ...]) -> None:
        calls.append((layer, bool(args) and args[0] is given))

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, QuantLayer):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(note, layer)))
        yield calls


def _invent(hint: Any) -> Any:
    """Seeded random tensors in place of their descriptions."""
    if isinstance(hint, dict) and _HINT in hint:
        shape, dtype, low, high = hint[_HINT]
        like = torch.empty(shape, dtype=torch.float32 if dtype.is_floating_point else dtype)
        return uniform_like(like, low, high, torch.Generator().manual_seed(1))
    if isinstance(hint, dict):
        return {key: _invent(item) for key, item in hint.items()}
    if isinstance(hint, tuple | list):
        items = [_invent(item) for item in hint]
        return type(hint)(*items) if hasattr(hint, "_fields") else type(hint)(items)
    return hint
