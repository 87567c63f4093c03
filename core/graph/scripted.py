"""TorchScript modules inside an ordinary model."""

import io
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.graph.isolation import copy_of, quiet


class ScriptModuleWrapper(nn.Module):
    """An ordinary module that runs a ScriptModule, and holds its parameters under their own names.

    The tracer records it as one node. Unlike the ScriptModule, it can be pickled and takes hooks.
    """

    script: Any

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        if not isinstance(script, torch.jit.ScriptModule):
            cause = f"it wraps a ScriptModule, but got a {type(script).__name__}."
            raise ConfigError(cause, "Pass what `torch.jit.script` returned.", type(self).__name__)
        self._adopt(script)
        self.training = script.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.script.training = self.training
        return self.script(*args, **kwargs)

    def _adopt(self, script: Any) -> None:
        vars(self).update(script=script, **{name: getattr(script, name) for name in _MEMBERS})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.script._apply(fn, recurse)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "script" not in vars(self):
            raise AttributeError(name)
        return getattr(self.script, name)

    def __getstate__(self) -> dict[str, Any]:
        """The tensors travel beside the archive, so that those tied to other layers stay tied."""
        archive = io.BytesIO()
        with quiet():
            torch.jit.save(self.script, archive)
        state = {name: value for name, value in vars(self).items() if name not in _MEMBERS}
        return state | {"script": (archive.getvalue(), [tensor for _, _, tensor in _tensors(self.script)])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        archive, tensors = state["script"]
        with quiet():
            script = torch.jit.load(io.BytesIO(archive), map_location="cpu")
        for (owner, name, _), tensor in zip(list(_tensors(script)), tensors, strict=True):
            setattr(owner, name, tensor)
        super().__setstate__(state)
        self._adopt(script)


_MEMBERS = ("_parameters", "_buffers", "_modules")


def torchscript_wrapper(model: nn.Module) -> nn.Module:
    """A copy of `model` in which each ScriptModule is a `ScriptModuleWrapper`."""
    return wrap_scripts(copy_of(model))


def wrap_scripts(model: nn.Module, done: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    """In place, unless `model` itself is scripted."""
    done = {} if done is None else done
    if model not in done:
        done[model] = ScriptModuleWrapper(model) if isinstance(model, torch.jit.ScriptModule) else model
        if not isinstance(done[model], ScriptModuleWrapper):
            children = {name: child for name, child in model._modules.items() if child is not None}
            model._modules.update({name: wrap_scripts(child, done) for name, child in children.items()})
    return done[model]


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule | ScriptModuleWrapper)


def _tensors(script: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for _, owner in script.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield owner, name, tensor
