"""Walks the arguments and results of torch functions. Unlike torch's pytrees, it enters slices and not QuantTensors."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        items = tuple(map_leaves(function, item) for item in value)
        return value._make(items) if hasattr(value, "_make") else items
    return function(value)


def leaves(value: Any) -> list[Any]:
    """All that `map_leaves` would visit."""
    found: list[Any] = []
    map_leaves(found.append, value)
    return found
