"""Lets a quantized model go back to an earlier revision of its recipe, when it loads a checkpoint of that one.

Users reload by calling `quantize` again. If the recipe has since added or retired quantizers, the model holds both
sets, and the checkpoint's keys choose between them. The earlier revision also has no arithmetic of a target's.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from core.nn.kernel import KERNEL
from core.quant.quantizers import FollowingQuantizer
from core.quant.state import SavedQuantizer, check_checkpoint

Slot = tuple[nn.Module, str]


def note_revision(model: nn.Module, added: Collection[Slot], retired: Collection[Slot]) -> None:
    """Takes the `retired` quantizers out of use."""
    paths = {layer: path for path, layer in model.named_modules()}
    spares = {(paths[layer], slot): getattr(layer, slot) for layer, slot in retired}
    for layer, slot in retired:
        setattr(layer, slot, None)
    new = [(paths[layer], slot) for layer, slot in added if getattr(layer, slot) is not None]
    vars(model).update(_spares=spares | dict.fromkeys(new), _is_earlier=False)
    vars(model)["_revision"] = [".".join(each) for each in new], [".".join(each) for each in spares], []
    note_pair_limits(model)


def note_pair_limits(model: nn.Module) -> None:
    """A checkpoint that lacks one of the limits which the model has now is of the earlier revision."""
    limited = [path for path, x in model.named_modules() if isinstance(x, FollowingQuantizer) and x.form.pair_limit]
    vars(model)["_revision"] = *vars(model)["_revision"][:2], limited


@contextlib.contextmanager
def revision_of(model: nn.Module, state: Mapping[str, Any], prefix: str) -> Iterator[None]:
    """Switches to the checkpoint's revision, and back if the block fails."""
    switches = _is_earlier(model, state, prefix) not in (None, vars(model).get("_is_earlier"))
    with contextlib.ExitStack() as undo:
        if switches:
            _switch(model)
            undo.callback(_switch, model)
        yield
        undo.pop_all()


def follow_checkpoint(model: nn.Module, state: Mapping[str, Any], prefix: str, *hook_arguments: Any) -> None:
    """Switches to the checkpoint's revision, and raises if the load would fail. Pickled models name this function."""
    with revision_of(model, state, prefix):
        check_checkpoint(model)


def _is_earlier(model: Any, state: Mapping[str, Any], prefix: str) -> bool | None:
    """None if the checkpoint does not tell, as that of the float model."""
    added, retired, limited = vars(model).get("_revision", ((), (), ()))
    owners = {key.removeprefix(prefix).rpartition(".")[0] for key in state if key.startswith(prefix)}
    if not owners.isdisjoint(added) or not owners.isdisjoint(retired):
        return owners.isdisjoint(added)
    modules = dict(model.named_modules())
    for path in (path for path in limited if isinstance(modules.get(path), FollowingQuantizer)):
        if (saved := modules[path]._saved_description(state, f"{prefix}{path}.")) is not None:
            return "pair_limit" not in saved
    has_scales = any(isinstance(each, SavedQuantizer) and path in owners for path, each in modules.items())
    return bool(added) if has_scales and (added or retired) else None


def _switch(model: Any) -> None:
    device, spares = next(model.parameters()).device, {}
    kernels = {(path, KERNEL): None for path, layer in model.named_modules() if KERNEL in vars(layer)}
    for (path, slot), spare in (kernels | model._spares).items():
        layer = model.get_submodule(path)
        if slot == KERNEL:
            spares[path, slot] = vars(layer).pop(KERNEL, None)
            vars(layer).update({KERNEL: spare} if spare else {})
        else:
            spares[path, slot] = getattr(layer, slot)
            setattr(layer, slot, spare and spare.to(device).train(layer.training))
    vars(model).update(_spares=spares, _is_earlier=not model._is_earlier)
