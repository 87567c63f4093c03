"""Finds the line of the user's model that is running."""

import contextlib
import inspect
import os
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", contextlib.__file__)


def model_line() -> str:
    """The innermost running line that is neither torch's nor ours. In a traced model, the line that it stands for."""
    frame = _model_frame()
    if frame is None:
        return "unknown line"
    file = Path(frame.f_code.co_filename).name
    file = "the traced model" if file.startswith("<eval_with_key>") else file  # each copy's has another number
    return traced_origin().get("line") or f"{file}, line {frame.f_lineno}"


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's that `error` came through."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else "unknown line"


def traced_origin() -> dict[str, str]:
    """If a traced model is running, what its current node says about its place in the model that it came from."""
    frame = _model_frame()
    if frame is None or not frame.f_code.co_filename.startswith("<"):
        return {}
    module = frame.f_locals.get("self")
    origins = vars(module).get("_origins") if isinstance(module, fx.GraphModule) else None
    return {} if origins is None else dict(origins.get(frame.f_lineno, {}))


def numbers_nearby(takes_plain_size: bool, per_sample: int = 1) -> set[int]:
    """The whole numbers that the running function of the model names, if it may compare a plain size with them.

    A size that is read from a shape leaves a guard, unless `int` unwraps it or a set is searched for it. The size may
    be `per_sample` times the batch size.
    """
    frame = _model_frame()
    if frame is None:
        return set()
    code, scope = frame.f_code, {**frame.f_globals, **frame.f_locals}
    if not (takes_plain_size or "int" in code.co_names or any(isinstance(x, frozenset) for x in code.co_consts)):
        return set()
    values: list[Any] = [*code.co_consts, *frame.f_locals.values(), *map(scope.get, code.co_names)]
    for _ in range(2):  # as in `self.config.batch_size`
        values += [vars(x).get(name) for x in values if hasattr(x, "__dict__") for name in code.co_names]
    values += [item for x in values if type(x) in (tuple, list, set, frozenset, dict) and len(x) < 16 for item in x]
    named = {x for x in values if type(x) is int and x > 1}
    named |= {x * factor for x in named for factor in named if factor <= 4}
    named |= {x // per_sample for x in named if not x % per_sample}
    return {x for x in named if 3 < x <= 1 << 20}


def _model_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
