"""Turns misspelt and ill-typed options into `ConfigError`, and gives older pickles the options that they lack."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

import attrs

from core.errors import ConfigError

_Class = TypeVar("_Class", bound=type)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def suggestion(given: str, known: Collection[str]) -> str:
    """A remedy for a name that is not among `known`."""
    close = difflib.get_close_matches(given, known, n=1) or [name for name in known if given in name]
    guess = f"Did you mean `{close[0]}`? " if close else ""
    return f"{guess}Choose from: {', '.join(known)}." if known else "Leave it out."


def reject_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(f"there is no option `{name}`.", suggestion(name, known), owner)


def strict_options(cls: _Class) -> _Class:
    """Makes a call that does not fit the class's `__init__` raise `ConfigError` rather than a bare `TypeError`."""
    init = cls.__init__  # type: ignore[misc]
    signature = inspect.signature(init)
    known = list(signature.parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        reject_unknown(type(self).__name__, kwargs, known)
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            positional = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
            remedy = f"Call it as {type(self).__name__}({', '.join(positional)}), with all other options by keyword."
            raise ConfigError(f"{error}.", remedy, type(self).__name__) from None
        init(self, *args, **kwargs)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def fills_new_fields(cls: _Class) -> _Class:
    """For an attrs class that pickled models hold: a field that an older pickle lacks takes its default."""

    def restore(self: Any, state: dict[str, Any]) -> None:
        for field in attrs.fields(type(self)):
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    cls.__setstate__ = restore  # type: ignore[attr-defined]
    return cls


def strict_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a misspelt keyword raise `ConfigError` with the nearest name."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        reject_unknown(function.__name__, kwargs, known)
        return function(*args, **kwargs)

    return checked


def require(holds: bool, owner: object, option: str, value: object, expected: str) -> None:
    if not holds:
        name = owner if isinstance(owner, str) else type(owner).__name__
        raise ConfigError(f"`{option}` cannot be {value!r}.", f"Pass {expected}.", name)


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
