"""Calls a target's own code, so that a failure in it names its makers."""

from typing import Any

from core._files import PathLike, require_writable, write_whole
from core.backend.registry import Registry
from core.errors import CoreError, PluginError


def guarded(manager: Any, method: str, *arguments: Any) -> Any:
    try:
        return getattr(manager, method)(*arguments)
    except CoreError:
        raise
    except Exception as error:
        remedy = f"Report this to the makers of `{type(manager).__module__}`."
        raise PluginError(f"its `{method}` failed: {error!r}.", remedy, f"target '{manager.name}'") from error


def serialized(manager: Any, model: Any) -> bytes:
    content = guarded(manager, "serialize", model)
    if not isinstance(content, bytes | str):
        cause = f"its `serialize` gave a {type(content).__name__}."
        raise PluginError(cause, "Return bytes or text.", f"target '{manager.name}'")
    return content.encode() if isinstance(content, str) else content


def in_several_files(manager: Any, model: Any, name: str) -> Any:
    """What an ONNX manager saves in the place of one file past 2 GB, or else None."""
    return getattr(manager, "_in_several_files", lambda *_: None)(model, name)


def saved_size(manager: Any, model: Any) -> int:
    content, beside = in_several_files(manager, model, "model.onnx") or (serialized(manager, model), {})
    return len(content) + sum(len(piece) for pieces in beside.values() for piece in pieces)


def save(manager: Any, model: Any, path: PathLike) -> None:
    several = in_several_files(manager, model, require_writable(path).name)
    write_whole(path, *(several or [serialized(manager, model)]))


def transformed(manager: type[Any], model: Any) -> Any:
    own = [(transform, manager.__name__) for transform in manager.model_transforms]
    for transform, origin in own + Registry(manager).added["core_transforms"]:
        try:
            result = transform(model)
            if result is not None and not isinstance(result, type(model)):
                raise TypeError(f"it returned a {type(result).__name__} for a {type(model).__name__}")
        except CoreError:
            raise
        except Exception as error:
            cause = f"its transform `{getattr(transform, '__name__', type(transform).__name__)}` failed: {error!r}."
            raise PluginError(cause, "Report this to its makers.", origin) from error
        model = model if result is None else result
    return model
