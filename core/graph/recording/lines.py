"""Finds the line of the user's model that is running."""

import contextlib
import inspect
import os
import traceback
from pathlib import Path
from types import FrameType

import torch
from torch import fx

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", contextlib.__file__)


def model_line() -> str:
    """The innermost running line that is neither torch's nor ours. In a traced model, the line that it stands for."""
    frame = _model_frame()
    if frame is None:
        return "unknown line"
    return traced_origin().get("line") or f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"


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


def _model_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
