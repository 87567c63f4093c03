"""Saves a part of a model, to put it back after a trial or an error."""

import contextlib
import copy
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_MOST_IN_MEMORY = 1 << 26  # bytes


class Snapshot:
    """The tensors and attributes of `modules` (not of their children), further `tensors`, and `others`' attributes.

    The copies are held on the CPU, or in a temporary file if they are large. `restore` writes in place, so an optimizer
    built earlier keeps training.
    """

    def __init__(
        self, modules: Iterable[nn.Module], tensors: Iterable[Tensor] = (), others: Iterable[nn.Module] = ()
    ) -> None:
        modules = list(modules)
        own = [x for each in modules for x in (*each.parameters(False), *each.buffers(False))]
        held = {id(x): x for x in (*own, *tensors) if has_values(x)}
        is_large = sum(x.nbytes for x in held.values() if _is_plain(x)) > _MOST_IN_MEMORY
        self._filed = [x for x in held.values() if is_large and _is_plain(x)]
        self._values = [(x, x.detach().to("cpu", copy=True)) for x in held.values() if not (is_large and _is_plain(x))]
        if self._filed:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.writelines(_bytes_of(x.detach().cpu().contiguous()) for x in self._filed)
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
        if self._filed:
            self._file.seek(0)
        for tensor in self._filed:
            self._file.readinto(_bytes_of(value := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")))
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


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided


def _bytes_of(x: Tensor) -> Any:
    return x.view(-1).view(torch.uint8).numpy()
