"""Sees the whole of the `load_state_dict` call that is running, and makes it succeed or change nothing.

torch shows each module only its own keys, and reports what does not fit after it has overwritten the rest.
"""

import contextlib
import contextvars
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from core.errors import CheckpointError

_SHOWN = 3
_is_guarded = contextvars.ContextVar("is_guarded", default=False)


class Load(NamedTuple):
    model: nn.Module
    state: Mapping[str, Any]
    strict: bool
    assign: bool


def running_load() -> Load | None:
    """None under a loader that calls `_load_from_state_dict` itself."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return (
        None if frame is None else Load(*(frame.f_locals[name] for name in ("self", "state_dict", "strict", "assign")))
    )


def is_guarded() -> bool:
    """Whether the running load will be undone if it fails."""
    return _is_guarded.get()


@contextlib.contextmanager
def undone_on_failure(model: nn.Module, name: str) -> Iterator[None]:
    """Around a load. `name` says in an error which checkpoint is meant."""
    tensors = [x for x in itertools.chain(model.parameters(), model.buffers()) if _has_values(x)]
    values = [x.detach().to("cpu", copy=True) for x in tensors]
    tables: list[tuple[Any, Any]]
    tables = [(x, dict(x)) for each in model.modules() for x in (vars(each), each._parameters, each._buffers)]
    token = _is_guarded.set(True)
    try:
        yield
    except BaseException as error:
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
        for table, content in tables:
            table.clear()
            table.update(content)
        if type(error) is RuntimeError and str(error).startswith("Error(s) in loading"):
            raise _of_another_model(error, name) from None
        raise
    finally:
        _is_guarded.reset(token)


def looks_unfit(load: Load, optional: tuple[str, ...]) -> bool:
    """Only trying can tell, as a module may rename and reshape what it loads. Keys under `optional` may be absent."""
    own: dict[str, Tensor] = {}
    for path, module in load.model.named_modules(remove_duplicate=False):
        if any(cls.__module__.startswith("torch.distributed.fsdp") for cls in type(module).__mro__):
            return False  # each rank holds a part, and loading twice would confuse it
        tensors = (*module._parameters.items(), *module._buffers.items())
        saved = {name: x for name, x in tensors if x is not None and name not in module._non_persistent_buffers_set}
        own |= {f"{path}.{name}".lstrip("."): x for name, x in saved.items()}
    for key, value in load.state.items():
        is_checked = key in own and _has_values(own[key]) and key.rpartition(".")[2] != "format"
        if is_checked and not (isinstance(value, Tensor) and value.shape == own[key].shape):
            return True
    return load.strict and any(key not in own or not key.startswith(optional) for key in own.keys() ^ load.state.keys())


def refuse_misreadings(load: Load) -> None:
    """Raises for entries that torch would take without a word, and that mean something else in the model."""
    for path, module in load.model.named_modules():
        prefix, name = f"{path}.".lstrip("."), path or type(module).__name__
        if getattr(module, "_was_batch_norm", False) and prefix + "running_var" in load.state:
            cause = "the checkpoint has a batch norm here, whose statistics the model has merged into weights."
            raise CheckpointError(cause, "Load it into the float model, and quantize that.", name)
        if check := getattr(type(module), "_check_entries", None):
            check(module, load.state, prefix)
        for key, parameter in module.named_parameters(recurse=False):
            value = load.state.get(prefix + key)
            if isinstance(value, Tensor) and parameter.is_floating_point() and not value.is_floating_point():
                cause = f"the checkpoint's `{key}` is {value.dtype}: it holds codes, not real values."
                raise CheckpointError(cause, "Load a file saved from `model.state_dict()`.", name)


def is_readable(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a whole tensor with values. A sharded one is not."""
    return type(value) in (Tensor, nn.Parameter) and not value.is_meta


def _has_values(x: Tensor) -> bool:
    return not nn.parameter.is_lazy(x) and not x.is_meta


def _of_another_model(error: RuntimeError, name: str) -> CheckpointError:
    found = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
    shown = " ".join(line if len(line) <= 300 else f"{line[:300]}..." for line in found[:_SHOWN])
    more = f" {len(found) - _SHOWN} more entries do not fit." * (len(found) > _SHOWN)
    leaving_out = "leave out those of another shape, and " * ("size mismatch" in str(error))
    remedy = f"Build the model that was saved. To take only the entries that fit, {leaving_out}pass `strict=False`."
    return CheckpointError(f"the checkpoint is incomplete, or that of another model. {shown}{more}", remedy, name)
