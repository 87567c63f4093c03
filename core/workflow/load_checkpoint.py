"""Loads a checkpoint whole, or not at all."""

import contextlib
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from core._files import PathLike
from core._options import require, strict_keywords
from core.errors import CheckpointError, ConfigError
from core.graph.inputs import unwrap
from core.quant.distributed import require_whole
from core.quant.loading import undone_on_failure

_NESTED = ("state_dict", "model_state_dict", "model", "net")  # where training scripts put the model's entries
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # the prefixes of DDP, torch.compile and Lightning


class Skipped(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@strict_keywords
def load_checkpoint(model: nn.Module, checkpoint: PathLike | Mapping[str, Any], *, strict: bool = True) -> Skipped:
    """Loads in place, so that an optimizer built earlier keeps training. After any error the model is as it was.

    Args:
        model: A quantized model. Meanwhile a copy of its tensors is held on the CPU.
        checkpoint: A `state_dict`, or the path of one in safetensors' format or torch's, which is read with
            `weights_only=True`. It may be nested under a key such as `state_dict`, and have a wrapper's prefix.
        strict: Whether the checkpoint must have all the model's entries, and no others. The float twin's passes.

    Returns:
        `missing_keys` and `unexpected_keys`, as from `load_state_dict`.

    Raises:
        ConfigError: It is damaged or incomplete, or comes from another model or a newer release.
    """
    is_path = isinstance(checkpoint, str | os.PathLike)
    is_known = is_path or isinstance(checkpoint, Mapping)
    require(is_known, "load_checkpoint", "checkpoint", type(checkpoint), "a path or a dict")
    model = unwrap(model)
    require_whole(model)
    name = str(checkpoint) if is_path else type(model).__name__
    own, aliases = model.state_dict(keep_vars=True), dict[str, str]()
    if any(isinstance(x, torch.Tensor) and x.is_meta for x in own.values()):
        remedy = "Call `model.to_empty(device=...)` first."
        raise ConfigError("it is on the meta device, which holds no values.", remedy, type(model).__name__)
    state = _entries(_read(Path(name), aliases) if is_path else checkpoint, name)
    version_notes = getattr(state, "_metadata", None)
    entries = {alias: state[key] for alias, key in aliases.items() if key in state} | dict(state)
    for prefix in _WRAPPERS * 2:  # in any order
        if all(key.startswith(prefix) for key in entries) and not all(key.startswith(prefix) for key in own):
            entries, version_notes = {key.removeprefix(prefix): value for key, value in entries.items()}, None
    if not entries.keys() & own.keys():
        found = f"Its first is `{next(iter(entries))}`." if entries else "It is empty."
        cause = f"the checkpoint has none of the model's entries. {found}"
        raise CheckpointError(cause, "Build the model that was saved.", name)
    ordered: Any = OrderedDict(entries)
    ordered._metadata = version_notes
    with undone_on_failure(model, name):
        return Skipped(*model.load_state_dict(ordered, strict))


def _read(path: Path, aliases: dict[str, str]) -> Any:
    """`aliases` gets the further names of shared tensors, which safetensors stores once."""
    from safetensors import safe_open

    if not path.is_file():
        raise ConfigError("there is no such file.", "Pass the path of a checkpoint.", str(path))
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if not is_safetensors:
            _test_checksums(path)
            return torch.load(path, "cpu", weights_only=True)
        with safe_open(path, "pt") as tensors:
            aliases.update(tensors.metadata() or {})
            return {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
    except pickle.UnpicklingError as error:
        raise _not_tensors_alone(path) from error
    except Exception as error:
        cause = f"it cannot be read, and may be cut short or damaged ({type(error).__name__})."
        raise CheckpointError(cause, "Copy or save it again.", str(path)) from error


def _test_checksums(path: Path) -> None:
    """torch writes them, unless told not to, but does not read them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(each.CRC for each in archive.infolist()) and (damaged := archive.testzip()):
                raise zipfile.BadZipFile(damaged)


def _not_tensors_alone(path: Path) -> CheckpointError:
    cause = "it is damaged, or holds more than tensors."
    with contextlib.suppress(Exception):  # it does not read torch's older format
        if found := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            cause = f"it holds more than tensors ({', '.join(found[:3])}), and loading that could run code."
    remedy = (
        "Save `model.state_dict()`, with no model or other object beside it. If you trust this file, "
        "`torch.load(path, weights_only=False)` opens it."
    )
    return CheckpointError(cause, remedy, str(path))


def _entries(state: Any, name: str) -> Mapping[str, Any]:
    if isinstance(state, Mapping):
        state = next((state[key] for key in _NESTED if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise CheckpointError(f"it holds a {type(state).__name__}.", "Save `model.state_dict()`.", name)
    return state
