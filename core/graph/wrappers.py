"""Stand-ins for what a `TorchFunctionMode` cannot see: arithmetic on sizes, text made from them, and TorchScript."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from core.graph.notes import annotate
from core.graph.scripted import ScriptModuleWrapper, torchscript_wrapper

__all__ = ["FloatWrapper", "IntWrapper", "ScriptModuleWrapper", "StrWrapper", "torchscript_wrapper"]


def guard(compare: Callable[[Any, Any], bool], left: Any, right: Any, outcome: bool) -> bool:
    """The target of a node that notes which way a branch on sizes went. Tells whether it would go so again."""
    return compare(left, right) == outcome


class Wrapper:
    """A value that adds a node to its graph for all that is done with it. Outside a recording it is the plain value."""

    node: fx.Node | None = None
    locate: Callable[[], str]

    def __bool__(self) -> bool:
        return bool(operator.ne(self, type(unwrap(self))()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(unwrap(self)), (unwrap(self),)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()


class NumberWrapper(Wrapper):
    pass


class IntWrapper(NumberWrapper, int):
    """A size, or a whole number computed from sizes. Comparing it leaves a guard."""

    __hash__ = int.__hash__


class FloatWrapper(NumberWrapper, float):
    """A fraction computed from sizes."""

    __hash__ = float.__hash__


class StrWrapper(Wrapper, str):
    """Text made from sizes. Finding it among a dict's keys, as in `self.heads[str(width)]`, leaves a guard."""

    __hash__ = str.__hash__


def wrap(value: Any, node: fx.Node, locate: Callable[[], str]) -> Any:
    """`locate` gives the line of the model that is running."""
    kind = IntWrapper if isinstance(value, int) else FloatWrapper if isinstance(value, float) else StrWrapper
    wrapper = kind(value)
    wrapper.node, wrapper.locate = node, locate
    return wrapper


def unwrap(value: Any) -> Any:
    if isinstance(value, StrWrapper):
        return str.__str__(value)
    return int(value) if isinstance(value, IntWrapper) else float(value) if isinstance(value, FloatWrapper) else value


def node_of(value: Any) -> fx.Node | None:
    """A wrapper's node, while its graph is being recorded. A model may keep a size from an earlier run."""
    node = value.node if isinstance(value, Wrapper) else None
    return None if node is None or node.graph.find_nodes(op="output") else node


def _recorded(function: Callable[..., Any], takes: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Wrapper, *others: Any) -> Any:
        if not all(isinstance(other, takes) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        result = function(*map(unwrap, operands))
        live: list[Any] = [x for x in operands if node_of(x) is not None]
        if not live:
            return result
        graph, locate = live[0].node.graph, live[0].locate
        arguments: tuple[Any, ...] = tuple(node_of(x) or unwrap(x) for x in operands)
        if isinstance(result, bool):
            annotate(graph.call_function(guard, (function, *arguments, result)), line=locate())
            return result
        return wrap(result, graph.call_function(function, arguments), locate)

    return method


for _owner, _takes, _arithmetic in (
    (NumberWrapper, int | float, "add sub mul truediv floordiv mod pow"),
    (IntWrapper, int, "lshift rshift and or xor"),
    (StrWrapper, str, "add"),
):
    for _name in _arithmetic.split():
        _function = getattr(operator, f"__{_name}__")
        setattr(_owner, f"__r{_name}__", _recorded(_function, _takes, reflected=True))
        setattr(_owner, f"__{_name}__", _recorded(_function, _takes))
    for _name in () if _owner is IntWrapper else ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(_owner, f"__{_name}__", _recorded(getattr(operator, _name), _takes))
for _function in (operator.neg, abs, round, math.floor, math.ceil, math.trunc):
    setattr(NumberWrapper, f"__{_function.__name__}__", _recorded(_function, int))
for _name in ("str", "format"):
    setattr(NumberWrapper, f"__{_name}__", _recorded(format, str))
for _name, _function in (("divmod", lambda a, b: (a // b, a % b)), ("rdivmod", lambda a, b: (b // a, b % a))):
    setattr(NumberWrapper, f"__{_name}__", _function)
