"""Finds the repeated blocks of a model by its modules, and runs the model past those that are finished."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from core.nn.weighted import WeightedLayer
from core.tensor.nesting import map_leaves
from core.tensor.quant_tensor import is_tensor

Stack = tuple[nn.Module, ...]

_MOST_LAYERS = 16  # in one block


class Stop(BaseException):
    """Ends a run early. A model's own `except Exception` does not catch it."""


def stacks_of(module: nn.Module) -> list[Stack]:
    """The outermost lists of modules in which two or more hold layers with weights, and none holds many."""
    children = tuple(module.children())
    counts = [sum(isinstance(each, WeightedLayer) for each in child.modules()) for child in children]
    if isinstance(module, nn.ModuleList | nn.Sequential) and sum(map(bool, counts)) > 1 and max(counts) <= _MOST_LAYERS:
        return [children]
    return list(dict.fromkeys(stack for child in children for stack in stacks_of(child)))


@contextlib.contextmanager
def answering(modules: Sequence[nn.Module], answer: Callable[..., Any]) -> Iterator[None]:
    """For a while, `answer(module, forward, *args, **kwargs)` stands in for each module's `forward`."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            if "forward" in vars(module):
                undo.callback(vars(module).__setitem__, "forward", module.forward)
            else:
                undo.callback(vars(module).pop, "forward", None)
            vars(module)["forward"] = functools.partial(answer, module, module.forward)
        yield


def skipping(blocks: Sequence[nn.Module], result: Any) -> contextlib.AbstractContextManager[None]:
    """These blocks give `result` at once. That is right if nothing but the last one's result is used."""
    return answering(blocks, lambda module, *args, **kwargs: copied(result) if module is blocks[-1] else result)


def copied(value: Any) -> Any:
    """For code that may change it in place."""
    return map_leaves(lambda x: x.clone() if is_tensor(x) else x, value)
