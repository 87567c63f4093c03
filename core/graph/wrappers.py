"""Numbers that record what is done with them, so that arithmetic on sizes becomes part of the graph."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx


def guard(compare: Callable[[Any, Any], bool], left: Any, right: Any, outcome: bool) -> bool:
    """The target of a node that notes which way a branch on sizes went. Tells whether it would go so again."""
    return compare(left, right) == outcome


class NumberWrapper:
    node: fx.Node
    locate: Callable[[], str]

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(unwrap(self)), (unwrap(self),)


class IntWrapper(NumberWrapper, int):
    __hash__ = int.__hash__


class FloatWrapper(NumberWrapper, float):
    __hash__ = float.__hash__


def wrap(value: Any, node: fx.Node, locate: Callable[[], str]) -> Any:
    """`locate` gives the line of the model that is running."""
    wrapper = IntWrapper(value) if isinstance(value, int) else FloatWrapper(value)
    wrapper.node, wrapper.locate = node, locate
    return wrapper


def unwrap(value: Any) -> Any:
    return int(value) if isinstance(value, IntWrapper) else float(value) if isinstance(value, FloatWrapper) else value


def _recorded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: NumberWrapper, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        result = function(*map(unwrap, operands))
        arguments: tuple[Any, ...] = tuple(x.node if isinstance(x, NumberWrapper) else x for x in operands)
        graph = self.node.graph
        if isinstance(result, bool):
            arguments = (function, *arguments, result)
            graph.call_function(guard, arguments).meta["line"] = self.locate()
            return result
        return wrap(result, graph.call_function(function, arguments), self.locate)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(NumberWrapper, f"__r{_name}__", _recorded(getattr(operator, _name), reflected=True))
    setattr(NumberWrapper, f"__{_name}__", _recorded(getattr(operator, _name)))
for _name in ("neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(NumberWrapper, f"__{_name}__", _recorded(getattr(operator, _name)))
