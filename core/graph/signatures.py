"""The signatures of torch's functions. Most are written in C++ and have none that `inspect` can read.

Each table maps a function to a stand-in with its parameters, as `torch.overrides` lists them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

__all__ = ["get_nn_functional_overrides", "get_tensor_overrides", "get_testing_overrides", "get_torch_overrides"]

Table = Mapping[Callable[..., Any], Callable[..., Any]]


def get_testing_overrides() -> Table:
    """Every function that the tracer can record."""
    return MappingProxyType(torch.overrides.get_testing_overrides())


def get_torch_overrides() -> Table:
    """The functions in the `torch` namespace."""
    return _within(torch)


def get_tensor_overrides() -> Table:
    """The methods of `torch.Tensor`."""
    return _within(torch.Tensor)


def get_nn_functional_overrides() -> Table:
    """The functions in `torch.nn.functional`."""
    return _within(F)


def named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments that a call was given, by name. None if it is an overload that torch does not list."""
    code = getattr(function, "__code__", None)
    states_its_own = code is not None and code.co_argcount > 0  # some take `*args` and hand them on
    try:
        signature = inspect.signature(function if states_its_own else get_testing_overrides()[function])
        bound = signature.bind(*args, **kwargs).arguments
    except (KeyError, TypeError):
        return None
    named: dict[str, Any] = {}
    for name, value in bound.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_keywords else {"input" if name == "self" else name: value}
    return named


@functools.cache
def _within(namespace: ModuleType | type) -> Table:
    members = {id(member) for owner in getattr(namespace, "__mro__", [namespace]) for member in vars(owner).values()}
    return MappingProxyType({key: value for key, value in get_testing_overrides().items() if id(key) in members})
