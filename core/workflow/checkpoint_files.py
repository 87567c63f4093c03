"""Reads a checkpoint from a file, or from the shards that an index lists. It runs no code from them."""

import contextlib
import glob
import json
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from core.errors import CheckpointError, ConfigError
from core.graph.foreign import FROM_BREVITAS, FROM_ONNX, is_onnx

_IN_A_FOLDER = (
    "*.safetensors.index.json",
    "model.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
    "*-00001-of-*.safetensors",
    "*.safetensors",
    "*.pt",
    "*.pth",
    "*.ckpt",
)
_SHARD = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


def read_checkpoint(name: str, aliases: dict[str, str], whole: bool) -> Any:
    """`aliases` gets the further names of shared tensors, which safetensors stores once.

    With `whole`, one shard stands for all of them.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        path = _in_folder(path)
    index = path.with_name(f"{_SHARD.sub('', path.name)}.index.json")
    if whole and _SHARD.search(path.name) and os.path.isfile(index):
        path = index
    if not os.path.isfile(path):
        raise ConfigError("there is no such file.", "Pass the path of a checkpoint.", str(path))
    if path.name.endswith(".json"):
        shards = _shards(path)
    elif whole and _SHARD.search(path.name):
        stem, _, rest = path.name.rpartition("-of-")
        shards = sorted(path.parent.glob(f"{glob.escape(stem.rpartition('-')[0])}-*-of-{glob.escape(rest)}"))
    else:
        return _read(path, aliases)
    return {key: value for shard in shards for key, value in _read(shard, aliases).items()}


def _in_folder(folder: Path) -> Path:
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
    if len(found) != 1:
        cause = f"it is a folder with {'several checkpoints and no index' if found else 'no checkpoint'} in it."
        raise ConfigError(cause, "Pass the path of the checkpoint's file, or of its `.index.json`.", str(folder))
    return found[0]


def _shards(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        shards = [index.with_name(name) for name in dict.fromkeys(names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = "it is no index of shards, whose `weight_map` names a file in the same folder for each entry."
        raise CheckpointError(cause, "Pass the checkpoint's folder, or its `.index.json`.", str(index)) from error
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise CheckpointError(f"its shard {missing[0]} is missing.", "Copy all shards beside the index.", str(index))
    return shards


def _read(path: Path, aliases: dict[str, str]) -> Any:
    from safetensors import safe_open

    start = b""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{":
            _test_checksums(path)
            return torch.load(path, "cpu", weights_only=True)
        with safe_open(path, "pt") as tensors, torch.device("cpu"):
            aliases.update(tensors.metadata() or {})
            return {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
    except Exception as error:
        starts_as_onnx = start[:1] == b"\x08" and start[2:3] in (b"\x12", b":")  # its IR version, and the next field
        if is_onnx(path) or starts_as_onnx:
            raise CheckpointError("it is an ONNX file, and no checkpoint.", FROM_ONNX, str(path)) from None
        if isinstance(error, pickle.UnpicklingError):
            raise _not_tensors_alone(path) from error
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
            if any(name.startswith("brevitas.") for name in found):
                return CheckpointError("it is a pickled Brevitas model.", FROM_BREVITAS, str(path))
    remedy = (
        "Save `model.state_dict()`, with no model or other object beside it. If you trust this file, "
        "`torch.load(path, weights_only=False)` opens it."
    )
    return CheckpointError(cause, remedy, str(path))
