"""Saves a part of a model, to put it back after a trial or an error."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


class Snapshot:
    """The tensors and attributes of `modules` (not of their children), further `tensors`, and `others`' attributes.

    The copies are held on the CPU. `restore` writes in place, so an optimizer built earlier keeps training.
    """

    def __init__(
        self, modules: Iterable[nn.Module], tensors: Iterable[Tensor] = (), others: Iterable[nn.Module] = ()
    ) -> None:
        modules = list(modules)
        own = [x for each in modules for x in (*each.parameters(False), *each.buffers(False))]
        held = {id(x): x for x in (*own, *tensors) if has_values(x)}
        self._values = [(x, x.detach().to("cpu", copy=True)) for x in held.values()]
        tables: list[Any] = [
            x for each in modules for x in (vars(each), each._parameters, each._buffers, each._modules)
        ]
        tables += map(vars, others)
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        extended = [each for each in modules if type(each).set_extra_state is not nn.Module.set_extra_state]
        self._extras = [(each, copy.deepcopy(each.get_extra_state())) for each in extended]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self._values:
            tensor.copy_(value)
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for module, state in self._extras:
            module.set_extra_state(state)

    @contextlib.contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        """Ctrl-C counts as a failure."""
        try:
            yield
        except BaseException:
            self.restore()
            raise


def has_values(x: Tensor) -> bool:
    return not nn.parameter.is_lazy(x) and not x.is_meta
