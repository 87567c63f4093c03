"""The functions that a traced model's code calls. Pickled models name them, so their names and arguments are fixed."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core._torch import pytree
from core.errors import TraceError
from core.tensor.quant_tensor import is_quant_tensor, plain

_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TRACE_AGAIN = "Trace or quantize the original model again, with an example like this input."


def expect(left: Any, comparison: str, right: Any, outcome: bool, line: str, waived: bool = False) -> None:
    """A guard: the model made this comparison, and the graph holds only what it did after this outcome."""
    if not waived and getattr(operator, comparison)(left, right) != outcome:
        test = f"{left!r} {_SYMBOLS[comparison]} {right!r}"
        cause = f"the model goes another way on this input than on the example: `{test}` is {not outcome} ({line})."
        raise GuardError(cause, _TRACE_AGAIN)


def expect_size(x: Tensor, name: str, dim: int, size: int, line: str) -> None:
    if x.size(dim) != size:
        raise GuardError(
            f"dimension {dim} has size {x.size(dim)}, but the trace holds only for {size}, since the model hands that "
            f"size to plain Python, as `range`, `len` and `math.sqrt` do ({line}).",
            f"Keep the size in arithmetic and torch calls, as in `n ** 0.5`. Or: {_TRACE_AGAIN}",
            name,
        )


def expect_tensor(x: Any, name: str, rank: int) -> None:
    if not isinstance(x, Tensor) or x.dim() != rank:
        given = f"{x.dim()} dimensions" if isinstance(x, Tensor) else repr(x) if x is None else f"a {type(x).__name__}"
        cause = f"the model was traced with a tensor of {rank} dimensions, but got {given}."
        raise GuardError(cause, _TRACE_AGAIN, name)


def expect_constant(given: Any, name: str, value: Any) -> None:
    if isinstance(given, Tensor) or (given is not value and given != value):
        shown = "a tensor" if isinstance(given, Tensor) else repr(given)
        raise GuardError(f"the model was traced with {value!r}, but got {shown}.", _TRACE_AGAIN, name)


def expect_items(given: Any, name: str, count: int) -> None:
    found = len(pytree.tree_leaves(given, is_leaf=is_quant_tensor))
    if found != count:
        raise GuardError(f"the model was traced with {count} items in it, but got {found}.", _TRACE_AGAIN, name)


def expect_eval(training: bool, cause: str) -> None:
    if training:
        raise GuardError(f"the model runs only in eval mode, since in training {cause}", "Call `.eval()` on it.")


class GuardError(TraceError):
    """A traced model is called in a way that its graph does not cover."""


def by_mode(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


def only_in(training: bool, wanted: bool, callee: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """A call that the model makes in one mode alone. A `callee` that is text names a method of the first argument."""
    if training != wanted:
        return None
    return getattr(args[0], callee)(*args[1:], **kwargs) if isinstance(callee, str) else callee(*args, **kwargs)


def is_given(*arguments: Any) -> bool:
    return any(each is not None for each in arguments)


def if_given(arguments: list[Any], result: Any, otherwise: Any) -> Any:
    """What the model returns with its optional arguments, such as labels, or without them."""
    return result if is_given(*arguments) else otherwise


def on_a_copy(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """The out-of-place form of a function that has none."""
    result: Tensor = plain(x).clone()
    function(result, *args, **kwargs)
    return result


def apply_function(function: type[torch.autograd.Function], *args: Any) -> tuple[Any, ...]:
    result = function.apply(*args)
    return result if isinstance(result, tuple) else (result,)


def stop_gradients() -> bool:
    """The start of a `torch.no_grad()` block. Returns what `resume_gradients` takes at its end."""
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    return before


def resume_gradients(before: bool) -> None:
    torch.set_grad_enabled(before)


def value_of(x: Any) -> Any:
    return plain(x)


def rebuild(template: tuple[Any, list[Any]], *values: Any) -> Any:
    """An object like the one that the model returned. `template` is a copy of it, and the stand-ins for its tensors."""
    result, stand_ins = template
    return copy.deepcopy(result, {id(stand_in): value for stand_in, value in zip(stand_ins, values, strict=True)})
