"""The errors that core-quant raises. Each names the layer, the cause and the remedy."""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

__all__ = [
    "CalibrationError",
    "ConfigError",
    "CoreError",
    "NotCalibratedError",
    "PluginError",
    "TraceError",
    "UnsupportedError",
    "VerificationError",
]


class CoreError(Exception):
    """The base of all errors.

    `layer` is a name or the module itself. A module does not know its own path, so the path is looked up in the model
    that is running when the error is made.
    """

    def __init__(self, cause: str, remedy: str = "", layer: str | nn.Module = "") -> None:
        self.cause = cause
        self.remedy = remedy
        self.layer = layer if isinstance(layer, str) else _running_path(layer)
        where = f"{self.layer}: " if self.layer else ""
        super().__init__(f"{where}{cause}\nRemedy: {remedy}" if remedy else f"{where}{cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy, self.layer)


class ConfigError(CoreError, ValueError, TypeError):
    """An option, an argument or a checkpoint does not fit."""


class NotCalibratedError(CoreError):
    """A scale is needed that neither training nor calibration has set."""


class CalibrationError(CoreError):
    """The calibration data cannot give scales."""


class TraceError(CoreError):
    """The model's forward cannot be recorded as a graph."""


class UnsupportedError(CoreError):
    """The target, or the type, cannot do what was asked."""


class VerificationError(CoreError):
    """The exported file computes something other than the model."""


class PluginError(CoreError):
    """A target is missing, broken or in conflict with another."""


class CheckpointError(ConfigError, RuntimeError):
    """A checkpoint does not fit. Callers catch it as `ConfigError`, or as the `RuntimeError` that torch would raise."""


class SaveError(CoreError, OSError):
    """A file cannot be written. Callers catch it as `CoreError` or as `OSError`."""


_held: contextvars.ContextVar[dict[str, dict[str, str]] | None] = contextvars.ContextVar("warnings", default=None)
_SHOWN = 4


def some_of(names: Iterable[str]) -> str:
    """The first few, and a count of the others."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


@contextlib.contextmanager
def grouped_warnings() -> Iterator[dict[str, dict[str, str]]]:
    """Warnings that share a remedy come once, at the end, in the words of the first and with a count of the layers."""
    held: dict[str, dict[str, str]] = {}
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
    for remedy, causes in held.items():
        (layer, cause), *others = causes.items()
        alike = f" The like holds for {len(causes)} layers in all: {some_of(causes)}." if others else ""
        warn(cause + alike, "" if remedy == cause else remedy, layer)


def warn(cause: str, remedy: str = "", layer: str = "") -> None:
    """Warns in the words of an error, at the first line outside the core."""
    if (held := _held.get()) is not None:
        held.setdefault(remedy or cause, {}).setdefault(layer, cause)
        return
    frame, level = inspect.currentframe(), 1
    inside = str(Path(__file__).parent), contextlib.__file__
    while frame is not None and any(map(Path(frame.f_code.co_filename).is_relative_to, inside)):
        frame, level = frame.f_back, level + 1
    warnings.warn(str(CoreError(cause, remedy, layer)), stacklevel=level)


def _running_path(module: nn.Module) -> str:
    """The path of `module` in the outermost module on the call stack that holds it."""
    path = type(module).__name__
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner is not module and "_modules" in vars(owner):
            found = next((name for name, child in owner.named_modules() if child is module), None)
            if found is not None:
                path = found if "." in found or found not in _QUANTIZER_SLOTS else f"{type(owner).__name__}.{found}"
        frame = frame.f_back
    return path


# In a model that is one bare layer, these paths would not say which layer is meant.
_QUANTIZER_SLOTS = {"act_quant", "bias_quant", "input_quant", "output_quant", "weight_quant"}
