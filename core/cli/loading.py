"""Builds the user's model from a factory's name."""

import os
import pkgutil
import sys
import traceback
from pathlib import Path

from torch import nn

from core.errors import ConfigError, CoreError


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
        cause = f"the model cannot be built: {type(error).__name__}: {error}{where}."
        raise ConfigError(cause, remedy, name) from error
    if not isinstance(model, nn.Module):
        raise ConfigError(f"it gave a {type(model).__name__}.", remedy, name)
    return model


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", sys.prefix, sys.base_prefix))
