"""Builds the user's model from a factory's name."""

import importlib.util
import operator
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from torch import nn

from core.errors import ConfigError, CoreError
from core.graph.foreign import FROM_ONNX, is_onnx


def built(name: str) -> nn.Module:
    remedy = "Name a function that takes no arguments and gives the model: `package.module:factory` or `file.py:name`."
    if is_onnx(name):
        raise ConfigError("this is an ONNX file.", FROM_ONNX, name)
    if ":" not in name:
        raise ConfigError("this names no factory.", remedy, name)
    sys.path.append(os.getcwd())  # last, so that a stray file cannot stand in for a library
    try:
        factory = _resolved(name)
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


def _resolved(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    path = Path(os.path.expanduser(source)).absolute()
    if path.suffix != ".py":
        return pkgutil.resolve_name(name)
    sys.path.append(str(path.parent))  # for the file's own imports
    spec: Any = importlib.util.spec_from_file_location(f"_factory_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return operator.attrgetter(attribute)(module)


def _is_users(filename: str) -> bool:
    return not filename.startswith(("<", sys.prefix, sys.base_prefix))
