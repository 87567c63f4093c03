"""How the built-in quantizers are saved and loaded."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from core.errors import ConfigError
from core.quant.quantizer import Quantizer

STATE_VERSION = 1


class SavedQuantizer(Quantizer):
    """Saves a versioned description of itself under the key `format`, and loads only state that fits it.

    The description is JSON in a uint8 tensor, so that a `state_dict` holds tensors alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self._state_version = STATE_VERSION  # travels with a pickled model, for migrations

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The options that the saved state, and the trained weights, depend on."""

    def reset(self) -> None:
        """Forgets what training or calibration has set."""

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.description().items() if value)

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises if `state` was saved by a quantizer of another format."""
        if prefix + "format" not in state:
            return
        name = prefix.rstrip(".") or type(self).__name__
        try:
            saved = dict(json.loads(bytes(state[prefix + "format"].to(torch.uint8).tolist())))
            version = int(saved.pop("version"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = "the checkpoint's `format` entry cannot be read."
            raise ConfigError(cause, "Save the state_dict again, leaving its uint8 entries unchanged.", name) from error
        if version > STATE_VERSION:
            cause = f"the checkpoint has format version {version}, and this release reads up to {STATE_VERSION}."
            raise ConfigError(cause, "Upgrade core-quant.", name)
        own = self.description()
        differing = [key for key in {**own, **saved} if saved.get(key) != own.get(key)]
        if differing:
            theirs, ours = (", ".join(f"{key}={side.get(key)}" for key in differing) for side in (saved, own))
            raise ConfigError(
                f"the checkpoint was saved with {theirs}, but the model has {ours}.",
                "Build the model with the checkpoint's options. To take the weights alone and find new scales, load "
                "`{k: v for k, v in state.items() if '_quant.' not in k}`.",
                name,
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = json.dumps({"version": STATE_VERSION, **self.description()}, separators=(",", ":"))
        destination[prefix + "format"] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            self.reset()  # a float checkpoint: scales found for other weights do not suit these
            return
        self.check_state(state_dict, prefix)
        own = {key: value for key, value in state_dict.items() if key != prefix + "format"}
        super()._load_from_state_dict(own, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows the model to another device, but not to another type: `model.half()` must not move a scale."""

        def same_type(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(same_type, recurse)
        return self
