"""Lets a copy of a model run on the CPU, whatever device its code names."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core._torch import private
from core.tensor.nesting import map_leaves

CPU = torch.device("cpu")
_MOVED = "_core_was_moved"


def cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Sets `torch.set_default_device` aside."""
    return contextlib.nullcontext() if torch.empty(0).device == CPU else CPU


def twins_on_cpu(tensors: Iterable[Any]) -> dict[int, Tensor]:
    """A memo for `deepcopy`, with which a model's copy takes no memory on its device."""
    elsewhere = {
        id(x): x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.device.type not in ("cpu", "meta")
    }
    return {
        key: nn.Parameter(x.detach().cpu(), x.requires_grad) if isinstance(x, nn.Parameter) else x.detach().cpu()
        for key, x in elsewhere.items()
    }


def note_moved(copy: nn.Module) -> None:
    vars(copy)[_MOVED] = True


def redirected(model: Any) -> contextlib.AbstractContextManager[Any]:
    """The context in which to call a model. For a copy that was moved, each device that it names means the CPU."""
    parts = (model, *model.children()) if isinstance(model, nn.Module) else ()  # it may be in a wrapper of the core's
    return _OnCPU() if any(_MOVED in vars(each) for each in parts) else contextlib.nullcontext()


class _OnCPU(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_on_cpu, (args, dict(kwargs or {})))
        if func is Tensor.cuda:
            return args[0].to(CPU)
        if _is_elsewhere(kwargs.get("device")):
            kwargs["device"] = CPU
        if func is Tensor.to and len(args) > 1 and _is_elsewhere(args[1]):
            args = (args[0], CPU, *args[2:])
        return func(*args, **kwargs)


def _on_cpu(x: Any) -> Any:
    """A tensor that `forward` finds outside the model, as in a global variable. Each run gets a copy of its own."""
    with private("no_function_modes")():
        return x.detach().cpu() if type(x) is Tensor and not (x.is_cpu or x.is_meta) else x


def _is_elsewhere(device: Any) -> bool:
    return isinstance(device, torch.device | str | int) and not str(device).startswith(("cpu", "meta"))
