"""Finds an example for a model that was given none."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core.errors import ConfigError
from core.graph.inputs import Inputs, example_call, unwrap
from core.graph.recording.replay import uniform_like, value_range
from core.nn import QuantLayer
from core.tensor.nesting import leaves

_HINT, _RANGES = "_core_input_hint", "_core_input_ranges"

Ranges = dict[str, tuple[float, float]]  # by the name of an input
Trial = Callable[[], contextlib.AbstractContextManager[Any]]


@attrs.frozen
class Example:
    inputs: Inputs
    origin: str  # for the verification report
    guess: str | None = None  # why its shape may not be the one that the user means


def remember_inputs(model: nn.Module, inputs: Inputs, ranges: Ranges | None = None) -> None:
    """Notes the shapes, types and ranges of `inputs` on the model, in plain Python values, and none of the data.

    Optional arguments, such as labels, are left out. `ranges` are those of all the calibration data.
    """
    notes = vars(unwrap(model))
    inputs = inputs.without(notes.get("_optional", ()))
    described = [{_HINT: (tuple(x.shape), x.dtype, *value_range(x))} for x in inputs.tensors]
    if all(isinstance(constant, bool | int | float | str | None) for constant in inputs.tree.constants):
        notes[_HINT] = inputs.as_call(described)
    if ranges is not None:
        notes[_RANGES] = ranges


def widen(ranges: Ranges, inputs: Inputs) -> None:
    """Makes `ranges` cover the finite values of `inputs`."""
    for name, x in zip(inputs.tree.names, inputs.tensors, strict=True):
        if x.numel() and not x.is_complex():
            low, high = map(float, x.float().nan_to_num(0.0, 0.0, 0.0).aminmax())
            before = ranges.get(name, (low, high))
            ranges[name] = min(low, before[0]), max(high, before[1])


def calibrated_ranges(model: nn.Module) -> Ranges:
    return dict(vars(model).get(_RANGES, {}))


def find_example(model: nn.Module, trial: Trial) -> Example:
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
            inputs, watch = tried
            if watch.layers and shapes[watch.layers[0]] == shape:
                is_sure = not watch.preceded and watch.layers.count(watch.layers[0]) == 1
                guess = f"the file takes the shape {tuple(shape)}, which the first quantized layer last received"
                return Example(inputs, "an input shaped like the last one", None if is_sure else guess)
    remedy = "Pass `example=`: a tensor, a tuple of arguments or a dict of keywords."
    raise ConfigError("the shape of its input is not known.", remedy, type(model).__name__)


def _try(model: nn.Module, call: Any, trial: Trial) -> "tuple[Inputs, _Watch] | None":
    """What happens if the model runs on `call`; None if it does not."""
    watch = _Watch()
    try:
        inputs = Inputs.bind(model, *call).to("cpu")
        given = inputs.cloned()
        with contextlib.ExitStack() as hooks, trial(), watch:
            for layer in model.modules():
                if isinstance(layer, QuantLayer):
                    hooks.enter_context(layer.register_forward_pre_hook(watch.note))
            given.call(model)
    except Exception:
        return None
    return inputs, watch


class _Watch(TorchFunctionMode):
    """Notes the quantized layers that run, and whether any other operation comes before the first."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Any] = []
        self.preceded = False

    def note(self, layer: nn.Module, args: Any) -> None:
        self.layers.append(layer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.preceded |= not self.layers and any(isinstance(leaf, Tensor) for leaf in leaves(result))
        return result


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
