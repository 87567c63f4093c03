"""Measures how far a model's outputs are from those that it gives without quantizers."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core.graph.inputs import Inputs
from core.graph.objects import contents
from core.graph.randomness import kept_random_state
from core.nn import QuantLayer
from core.nn.bypass import Bypass
from core.ptq.batches import running
from core.tensor.quant_tensor import is_tensor, plain

_MOST_VALUES = 1 << 20  # of one output, for one batch. A language model's logits would outgrow the model
_DENSE_VALUES = 4096  # outputs of one sample, such as a row for each token, that tell much even of one sample
_CLEAR_RATIO = 1.25  # of two errors, where the samples are too few for a test
_PREMIUM = 1.04  # the ratio of two errors that an insurance may cost


def outputs_of(model: nn.Module, inputs: Inputs, index: int = 0) -> list[Tensor]:
    """The float outputs, thinned out if large. If there are none, as after `argmax`, the last quantized layer's."""
    last: list[Any] = []

    def note(layer: nn.Module, args: Any, result: Any) -> None:
        last[:] = [result]

    with contextlib.ExitStack() as hooks, running(model, inputs, index), kept_random_state():
        for layer in (each for each in model.modules() if isinstance(each, QuantLayer)):
            hooks.enter_context(layer.register_forward_hook(note))
        result = inputs.cloned().call(model)
    found = float_tensors(result) or float_tensors([*contents(result)]) or float_tensors(last)
    return [_thinned(y, inputs.batch_size) for y in [y for y in found if y.dim()] or found]


def float_tensors(value: Any) -> list[Tensor]:
    """Those in containers and dataclasses. Another object, such as a cache, holds state rather than results."""
    if is_tensor(value):
        return [plain(value)] if value.dtype.is_floating_point else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [y for part in value for y in float_tensors(part)] if isinstance(value, tuple | list) else []


def _thinned(y: Tensor, samples: int) -> Tensor:
    """With a row for each sample, or else one row."""
    rows = y.reshape(samples if y.dim() and len(y) == samples and y.numel() else 1, -1)
    if rows.numel() > _MOST_VALUES:
        generator = torch.Generator("cpu").manual_seed(0)
        count = max(_MOST_VALUES // len(rows), 1)
        rows = rows[:, torch.randint(rows.shape[1], (count,), generator=generator, device="cpu").to(y.device)]
    return rows.to(torch.promote_types(y.dtype, torch.float32))


def squared_errors(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """For each row, on the CPU. An output whose shape has changed, as a detector's may, counts as lost."""
    errors = []
    for index, b in enumerate(wanted):
        a = found[index] if index < len(found) and found[index].shape == b.shape else torch.zeros_like(b)
        errors.append(torch.where(b.isfinite(), a - b, 0.0).square().sum(1).cpu().double())
    rows = max(map(len, errors), default=1)
    return sum((each / (rows // len(each)) for each in errors), torch.zeros(rows, dtype=torch.float64, device="cpu"))


def energy(outputs: Sequence[Tensor]) -> float:
    return float(squared_errors((), outputs).sum())


def decibels(signal: float, noise: float) -> float:
    if not signal > 0 or not noise < math.inf:
        return math.inf if noise == 0 else -math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf


class Judge:
    """Holds the float model's outputs on some batches. Make it before any weight is rounded."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs]) -> None:
        self._model, self._batches = model, batches
        with Bypass(model).of_all():
            self._wanted = [outputs_of(model, inputs) for inputs in batches]
        self._signal = sum(map(energy, self._wanted))

    def errors(self) -> Tensor:
        """Each sample's squared error, with the model as it is now."""
        pairs = zip(self._batches, self._wanted, strict=True)
        return torch.cat([squared_errors(outputs_of(self._model, inputs), wanted) for inputs, wanted in pairs])

    def sqnr(self, errors: Tensor) -> float:
        return decibels(self._signal, float(errors.sum()))

    def helps(self, before: Tensor, after: Tensor) -> bool:
        """Whether the samples' errors fell by more than chance would explain: a paired test."""
        return self._passes(before - after, 0.8, before, after)

    def surely_helps(self, before: Tensor, after: Tensor) -> bool:
        """For a step that changes which rare values are clipped. One lucky sample must not decide."""
        return self._passes((before - after).sort().values[:-1], 2.0, before, after)

    def may_be_harmless(self, before: Tensor, after: Tensor) -> bool:
        return not self.surely_helps(after, before)

    def costs_little(self, before: Tensor, after: Tensor) -> bool:
        """For a step that guards against samples which are too rare to be among those held out."""
        return len(before) > 1 and bool(after.sum() < before.sum() * _PREMIUM)

    def _passes(self, gains: Tensor, standard_errors: float, before: Tensor, after: Tensor) -> bool:
        if len(gains) > 1:
            return bool(gains.mean() > standard_errors * gains.std() / math.sqrt(len(gains)))
        is_dense = sum(y.shape[1] for y in self._wanted[0]) >= _DENSE_VALUES
        return is_dense and bool(after.sum() * _CLEAR_RATIO < before.sum())
