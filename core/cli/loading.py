"""Builds the user's model from a factory's name, and loads its checkpoint."""

import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import ConfigError, CoreError

_NESTED = ("state_dict", "model_state_dict", "model", "net")  # where training scripts put the model's entries
_SHOWN = 3


def built(name: str) -> nn.Module:
    remedy = "Name a function or class that takes no arguments and gives the model, as `package.module:factory`."
    if ":" not in name:
        raise ConfigError("this names no factory.", remedy, name)
    sys.path.append(os.getcwd())  # last, so that a stray file cannot stand in for a library
    try:
        factory = pkgutil.resolve_name(name)
        model = factory if isinstance(factory, nn.Module) else factory()
    except CoreError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if _is_users(frame.filename)]
        where = "".join(f" ({Path(frame.filename).name}:{frame.lineno})" for frame in frames[-1:])
        raise ConfigError(
            f"the model cannot be built: {type(error).__name__}: {error}{where}.", remedy, name
        ) from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"it gave a {type(model).__name__}.", remedy, name)
    return model


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", sys.prefix, sys.base_prefix))


def load_into(model: nn.Module, path: Path) -> None:
    state, own = _read(path), model.state_dict()
    for prefix in ("module.", "_orig_mod.", "model.") * 2:  # of DDP, torch.compile and Lightning, in any order
        if all(key.startswith(prefix) for key in state) and not all(key.startswith(prefix) for key in own):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        found = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
        cause = f"it is the checkpoint of another model. {' '.join(line[:200] for line in found[:_SHOWN])}"
        raise ConfigError(
            cause, "Name the factory of the model that was saved, and save only its state_dict.", str(path)
        ) from error


def _read(path: Path) -> Mapping[str, Tensor]:
    from safetensors.torch import load_file

    if not path.is_file():
        raise ConfigError("there is no such file.", "Pass the path of a checkpoint.", str(path))
    state: Any
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "it is damaged, or holds more than tensors. Loading such a file could run code."
        raise ConfigError(
            cause, "Save `model.state_dict()`, with no model or other object beside it.", str(path)
        ) from error
    except Exception as error:
        cause = f"it cannot be read, and may be cut short ({type(error).__name__})."
        raise ConfigError(cause, "Copy or save it again.", str(path)) from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _NESTED if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ConfigError(f"it holds a {type(state).__name__}.", "Save `model.state_dict()`.", str(path))
    return state
