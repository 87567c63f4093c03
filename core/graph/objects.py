"""Looks inside whatever a model returns: dataclasses and caches as well as tuples and dicts."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from core.graph.wrappers import Wrapper
from core.tensor import QuantTensor


def contents(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """All that `value` holds and that has no parts itself, in a fixed order."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor | QuantTensor | Wrapper | type) or callable(value):
        yield value
        return
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, tuple | list):
        parts = list(value)
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif hasattr(value, "__dict__"):
        parts = list(vars(value).values())
    else:
        yield value
        return
    if id(value) not in seen:
        for part in parts:
            yield from contents(part, seen | {id(value)})


def template_of(value: Any) -> tuple[tuple[Any, list[Any]], list[Any]]:
    """The template that `runtime.rebuild` takes, and the tensors and sizes that were taken out of it."""
    live = {id(x): x for x in contents(value) if isinstance(x, Tensor | QuantTensor | Wrapper)}
    stand_ins = {key: torch.empty(0) for key in live}
    return (copy.deepcopy(value, dict(stand_ins)), list(stand_ins.values())), list(live.values())


class Opaque:
    """Keeps fx, and walks over arguments, from looking inside a value."""

    def __init__(self, value: Any) -> None:
        self.value = value
