"""Makes the functions that a copied model holds refer to the copy.

`deepcopy` shares functions. A hook or a lambda that mentions `self` would go on reading and changing the original.
"""

import functools
from collections.abc import Iterable
from types import CellType, FunctionType
from typing import Any

from core._torch import comes_from
from core.tensor.nesting import leaves, map_leaves


class Rebinder:
    """Puts an empty twin of each function among `held` into `memo`. After the deepcopy, `finish` fills them in."""

    def __init__(self, held: Iterable[Any], memo: dict[int, Any]) -> None:
        self._memo = memo
        self._twins: list[tuple[FunctionType, FunctionType]] = []
        self._prepare(held)

    def finish(self) -> None:
        for function, twin in self._twins:
            twin.__defaults__ = self._moved(function.__defaults__)
            twin.__kwdefaults__ = self._moved(function.__kwdefaults__)
            twin.__globals__.update({name: self._moved(value) for name, value in _globals_read(function).items()})
            for index, value in _cell_values(function).items():
                assert twin.__closure__ is not None
                twin.__closure__[index].cell_contents = self._moved(value)

    def _prepare(self, held: Iterable[Any]) -> None:
        for item in held:
            if isinstance(item, functools.partial):
                self._prepare(leaves((item.func, item.args, item.keywords)))
            elif isinstance(item, FunctionType) and id(item) not in self._memo and not _is_torchs(item):
                cells = tuple(CellType() for _ in item.__closure__ or ())
                twin = FunctionType(item.__code__, dict(item.__globals__), item.__name__, closure=cells)
                self._memo[id(item)] = functools.update_wrapper(twin, item)
                self._twins.append((item, twin))
                self._prepare(leaves([*_cell_values(item).values()]))

    def _moved(self, value: Any) -> Any:
        """The copy of a part of the model. Anything else, such as a list that a hook logs to, stays shared."""
        if id(value) in self._memo or not any(id(leaf) in self._memo for leaf in leaves(value)):
            return self._memo.get(id(value), value)
        return map_leaves(lambda leaf: self._memo.get(id(leaf), leaf), value)


def _is_torchs(function: FunctionType) -> bool:
    """These hold no model, and are recognised by identity."""
    return comes_from(function, "torch", "core")


def _globals_read(function: FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def _cell_values(function: FunctionType) -> dict[int, Any]:
    cells = enumerate(function.__closure__ or ())
    return {index: cell.cell_contents for index, cell in cells if cell != CellType()}
