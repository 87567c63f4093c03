"""How the built-in quantizers are saved and loaded."""

import itertools
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from core.errors import CheckpointError
from core.quant import loading
from core.quant.base import Quantizer

STATE_VERSION = 1


class SavedQuantizer(Quantizer):
    """Saves a versioned description of itself under the key `format`, and loads only state that fits it.

    The description is JSON in a uint8 tensor, so that a `state_dict` holds tensors alone.
    """

    _free_options: ClassVar[tuple[str, ...]] = ()  # those in the description that a checkpoint may differ in

    def __init__(self) -> None:
        super().__init__()
        self._state_version = STATE_VERSION  # travels with a pickled model, for migrations
        # Only a stand-in for the entry, since torch's distributed checkpoints know a model's keys from its buffers.
        self.register_buffer("format", torch.zeros(1, dtype=torch.uint8))

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The options that the saved state, and the trained weights, depend on."""

    def reset(self) -> None:
        """Forgets what training or calibration has set."""

    def reset_parameters(self) -> None:
        """The name under which torch's layers are set up after `to_empty`."""
        self.reset()

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.description().items() if value)

    def _saved_description(self, state: Mapping[str, Any], prefix: str) -> dict[str, Any] | None:
        if prefix + "format" not in state:
            return None
        name = prefix.rstrip(".") or type(self).__name__
        try:
            # Rounded, because an average of checkpoints makes floats of the bytes.
            saved = dict(json.loads(bytes(state[prefix + "format"].float().round().to(torch.uint8).tolist())))
            version = int(saved.pop("version"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = "the checkpoint's `format` entry cannot be read."
            remedy = "Save the state_dict again, leaving its uint8 entries unchanged."
            raise CheckpointError(cause, remedy, name) from error
        if version > STATE_VERSION:
            cause = f"the checkpoint has format version {version}, and this release reads up to {STATE_VERSION}."
            raise CheckpointError(cause, "Upgrade core-quant.", name)
        return saved

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises if `state` was saved by a quantizer of another format, or by one that had diverged."""
        own, name = self.description(), prefix.rstrip(".") or type(self).__name__
        saved = self._saved_description(state, prefix) or own
        for key in (*self._parameters, *self._buffers):
            if loading.is_readable(value := state.get(prefix + key)) and not _is_sound(key, value):
                cause = f"the checkpoint's `{key}` holds NaN or infinity."
                raise CheckpointError(cause, "Training had diverged: go back to an earlier checkpoint.", name)
        differing = [key for key in own | saved if saved.get(key) != own.get(key) and key not in self._free_options]
        if differing:
            theirs, ours = (", ".join(f"{key}={side.get(key)}" for key in differing) for side in (saved, own))
            raise CheckpointError(
                f"the checkpoint was saved with {theirs}, but the model has {ours}.",
                "Build the model with the checkpoint's options. To take the weights alone and find new scales, load "
                "`{k: v for k, v in state.items() if '_quant.' not in k}`.",
                name,
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = json.dumps({"version": STATE_VERSION, **self.description()}, separators=(",", ":"))
        destination[prefix + "format"] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            load = loading.running_load()
            if load is None or _is_of_float_twin(load):
                self.reset()  # scales found for other weights do not suit these
                return
            if not load.strict and not self.calibrated:  # it has no scale yet, so none is reported as missing
                return
        self.check_state(state_dict, prefix)
        if strict and prefix + "format" not in state_dict:
            missing.append(prefix + "format")
        own = {**state_dict, prefix + "format": self._buffers.get("format")}
        own = {key: value for key, value in own.items() if value is not None}
        super()._load_from_state_dict(own, prefix, metadata, strict, missing, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows the model to another device, but not to another type: `model.half()` must not move a scale."""

        def same_type(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(same_type, recurse)
        return self


def check_checkpoint(caller: nn.Module, *hook_arguments: Any) -> None:
    """Raises, before anything more is overwritten, if the running load would fail.

    Each quantized layer calls it before it loads, and the first one checks for the whole model. A model that the core
    has made calls it too, ahead of its float layers. Pickled models name this function.
    """
    load = loading.running_load()
    if load is None:
        return
    paths = load.model.named_modules(remove_duplicate=False)
    quantizers = ((path, module) for path, module in paths if isinstance(module, SavedQuantizer))
    first = next(quantizers, None)
    if first is None or not (caller is load.model or first[1] in caller.children()):
        return
    try:
        _check(load, dict((first, *quantizers)))
    except CheckpointError as error:
        if lost := [] if loading.is_guarded() else _loaded_before(caller, load):
            cause = f"{error.cause} torch has already loaded what fits of {', '.join(lost)}."
            hint = "`core.load_checkpoint` also protects such layers ahead of the first quantized one."
            remedy = f"{error.remedy} {hint}"
            raise CheckpointError(cause, remedy, error.layer) from None
        raise


def _is_sound(key: str, value: Tensor) -> bool:
    """Negative `steps` mean that there is no scale yet, and float16 makes them infinite."""
    return bool((value.clamp(min=0) if key == "steps" else value).isfinite().all())


def _check(load: loading.Load, quantizers: Mapping[str, SavedQuantizer]) -> None:
    for path, quantizer in quantizers.items():
        quantizer.check_state(load.state, f"{path}.".lstrip("."))
    loading.refuse_misreadings(load)
    own = tuple(f"{path}." for path in quantizers)
    optional = () if any(key.startswith(own) for key in load.state) else own
    if not loading.is_guarded() and loading.looks_unfit(load, optional):
        with loading.undone_on_failure(load.model, type(load.model).__name__):
            nn.Module.load_state_dict(*load)


def _loaded_before(caller: nn.Module, load: loading.Load) -> list[str]:
    earlier = itertools.takewhile(lambda pair: pair[1] is not caller, load.model.named_modules())
    owners = {key.rpartition(".")[0] for key in load.state}
    return [f"`{path or type(module).__name__}`" for path, module in earlier if path in owners]


def _is_of_float_twin(load: loading.Load) -> bool:
    """Whether the checkpoint has all the model's weights, and nothing of any quantizer."""
    own = tuple(f"{name}." for name, module in load.model.named_modules() if isinstance(module, Quantizer))
    weights = (name for name, _ in load.model.named_parameters() if not name.startswith(own))
    return not any(key.startswith(own) for key in load.state) and all(name in load.state for name in weights)
