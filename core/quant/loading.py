"""Sees the whole of the `load_state_dict` call that is running, and makes it succeed or change nothing.

torch shows each module only its own keys, and reports what does not fit after it has overwritten the rest.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from core._torch import comes_from
from core.errors import CheckpointError
from core.quant.snapshot import Snapshot, has_values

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
    torchs = vars(nn.modules.module)  # another library may have wrapped the method
    while frame is not None and not (frame.f_code.co_name == "load_state_dict" and frame.f_globals is torchs):
        frame = frame.f_back
    names = "self", "state_dict", "strict", "assign"
    return None if frame is None else Load(*(frame.f_locals[name] for name in names))


def is_guarded() -> bool:
    """Whether the running load will be undone if it fails."""
    return _is_guarded.get()


@contextlib.contextmanager
def undone_on_failure(model: nn.Module, name: str) -> Iterator[None]:
    """Around a load. `name` says in an error which checkpoint is meant."""
    snapshot, token = Snapshot(model.modules()), _is_guarded.set(True)
    try:
        with snapshot.restored_on_failure():
            yield
    except RuntimeError as error:
        if type(error) is RuntimeError and str(error).startswith("Error(s) in loading"):
            raise _of_another_model(error, name) from None
        raise
    finally:
        _is_guarded.reset(token)


def looks_unfit(load: Load, optional: tuple[str, ...]) -> bool:
    """Whether keys or shapes differ from the model's. Keys under `optional` may be absent.

    The load may still succeed, since a module can rename and reshape what it loads.
    """
    own: dict[str, Tensor] = {}
    for path, module in load.model.named_modules(remove_duplicate=False):
        if any(comes_from(cls, "torch.distributed.fsdp") for cls in type(module).__mro__):
            return False  # each rank holds a part, and loading twice would confuse it
        tensors = (*module._parameters.items(), *module._buffers.items())
        saved = {name: x for name, x in tensors if x is not None and name not in module._non_persistent_buffers_set}
        own |= {f"{path}.{name}".lstrip("."): x for name, x in saved.items()}
    for key, value in load.state.items():
        is_checked = key in own and has_values(own[key]) and key.rpartition(".")[2] != "format"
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


def _of_another_model(error: RuntimeError, name: str) -> CheckpointError:
    found = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
    shown = " ".join(line if len(line) <= 300 else f"{line[:300]}..." for line in found[:_SHOWN])
    more = f" {len(found) - _SHOWN} more entries do not fit." if len(found) > _SHOWN else ""
    leaving_out = "leave out those of another shape, and " if "size mismatch" in str(error) else ""
    remedy = f"Build the model that was saved. To take only the entries that fit, {leaving_out}pass `strict=False`."
    return CheckpointError(f"the checkpoint is incomplete, or that of another model. {shown}{more}", remedy, name)
