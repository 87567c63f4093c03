"""Sees whether a `torch.autograd.Function` is running. A `TorchFunctionMode` is told only of the calls inside it."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx

from core._torch import function_of_context


class FunctionWatch:
    def __init__(self) -> None:
        forwards = {cls: inspect.unwrap(cls.forward) for cls in _subclasses(Function) if "forward" in vars(cls)}
        self._classes = {forward.__code__: cls for cls, forward in forwards.items() if inspect.isfunction(forward)}

    def frame(self) -> FrameType | None:
        """That of the outermost running `forward`. Gradients are off inside one."""
        found, frame = None, None if torch.is_grad_enabled() else inspect.currentframe()
        while frame is not None:
            found, frame = frame if frame.f_code in self._classes else found, frame.f_back
        return found

    def call(self, frame: FrameType) -> tuple[type[Function], list[Any]]:
        """The class, and the arguments of its `apply`."""
        names, rest, _, values = inspect.getargvalues(frame)
        args = [*(values[name] for name in names), *(values[rest] if rest else ())]
        if args and isinstance(args[0], FunctionCtx):
            return function_of_context(args[0]), args[1:]
        return self._classes[frame.f_code], args


def _subclasses(cls: type[Function]) -> Iterator[type[Function]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
