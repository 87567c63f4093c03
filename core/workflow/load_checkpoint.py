"""Loads a checkpoint whole, or not at all."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from core._files import PathLike
from core._options import require, strict_keywords
from core.errors import CheckpointError, ConfigError, grouped_warnings, warn
from core.graph.foreign import FROM_BREVITAS, brevitas_key, refuse_brevitas
from core.graph.inputs import unwrap
from core.quant.distributed import require_whole
from core.quant.loading import undone_on_failure
from core.workflow.checkpoint_files import read_checkpoint
from core.workflow.checkpoint_layouts import entries_for


class Skipped(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@strict_keywords
def load_checkpoint(
    model: nn.Module, checkpoint: PathLike | Mapping[str, Any], *, strict: bool = True, prefix: str | None = None
) -> Skipped:
    """Loads in place, so that an optimizer built earlier keeps training. After any error the model is as it was.

    Args:
        model: A quantized model. Meanwhile a copy of its tensors is held on the CPU.
        checkpoint: A `state_dict`, or the path of one in safetensors' format or torch's, which is read with
            `weights_only=True`. For shards, that of their folder or their index. The model's entries may lie under
            any prefix or nested key, and what lies elsewhere is ignored.
        strict: Whether the checkpoint must have all the model's entries, and no others. The float twin's passes.
        prefix: Where the model's entries lie, if they fit in several places. An example is `"state_dict.ema."`.

    Returns:
        `missing_keys` and `unexpected_keys`, as from `load_state_dict`.

    Raises:
        ConfigError: It is damaged or incomplete, or comes from another model or a newer release.
    """
    is_path = isinstance(checkpoint, str | os.PathLike)
    is_known = is_path or isinstance(checkpoint, Mapping)
    require(is_known, "load_checkpoint", "checkpoint", type(checkpoint), "a path or a dict")
    require(isinstance(prefix, str | None), "load_checkpoint", "prefix", prefix, "text or None")
    model = unwrap(model)
    require_whole(model)
    refuse_brevitas(model)
    name = str(checkpoint) if is_path else type(model).__name__
    own, aliases = model.state_dict(keep_vars=True), dict[str, str]()
    if any(isinstance(x, torch.Tensor) and x.is_meta for x in own.values()):
        remedy = "Call `model.to_empty(device=...)` first."
        raise ConfigError("it is on the meta device, which holds no values.", remedy, type(model).__name__)
    state = read_checkpoint(name, aliases, whole=strict) if is_path else checkpoint
    if not isinstance(state, Mapping):
        raise CheckpointError(f"it holds a {type(state).__name__}.", "Save `model.state_dict()`.", name)
    if shared := {alias: state[key] for alias, key in aliases.items() if key in state}:
        state = shared | dict(state)
    entries = entries_for(own, state, prefix, name)
    if key := brevitas_key(entries.keys() - own.keys()):
        cause = f"the checkpoint is that of a Brevitas model, whose scales, such as `{key}`, cannot be loaded."
        if strict:
            raise CheckpointError(cause, f"{FROM_BREVITAS} `strict=False` takes the weights alone.", name)
        warn(cause, f"Calibrate or train the model. {FROM_BREVITAS}", name)
    ordered: Any = OrderedDict(entries)
    ordered._metadata = getattr(entries, "_metadata", None)
    with grouped_warnings(), undone_on_failure(model, name):
        return Skipped(*model.load_state_dict(ordered, strict))
