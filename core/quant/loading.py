"""Sees the whole of the `load_state_dict` call that is running.

torch shows each module only its own keys. From those, a quantizer cannot tell a float checkpoint from a partial one,
nor raise before the layers ahead of it are overwritten.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn


def running_load() -> tuple[nn.Module, Mapping[str, Any]] | None:
    """The model and the checkpoint. None under a loader that calls `_load_from_state_dict` itself."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return None if frame is None else (frame.f_locals["self"], frame.f_locals["state_dict"])
