"""The float model's values of the tensors that the methods change."""

import mmap
import tempfile

import torch
from torch import Tensor, nn

from core._torch import BatchNorm
from core.graph.isolation import release_memory
from core.nn.composite import CompositeLayer
from core.nn.weighted import WeightedLayer
from core.ptq.ownership import reader_counts

_MOST_IN_MEMORY = 1 << 28  # bytes
_ALIGNMENT = 64


def changeable(model: nn.Module) -> list[Tensor]:
    """The tensors that GPTQ and bias correction may change, apart from the quantizers' own."""
    layers = [module for module in model.modules() if isinstance(module, WeightedLayer | CompositeLayer | BatchNorm)]
    return list({id(x): x for layer in layers for x in (*layer.parameters(False), *layer.buffers(False))}.values())


class Originals(dict[int, Tensor]):
    """By the id of the model's tensor. A large model's lie in a mapped file, so that only those in use take memory."""

    _mapped: mmap.mmap | None = None

    def fill(self, model: nn.Module) -> "Originals":
        """A tensor that several layers hold, as a tied embedding, is never changed and needs no copy."""
        holders, tensors = reader_counts(model), changeable(model)
        on_cpu = [x for x in tensors if holders[id(x)] <= 1 and x.is_cpu and x.numel()]
        if sum(x.nbytes for x in on_cpu) > _MOST_IN_MEMORY and hasattr(mmap, "MADV_DONTNEED"):
            self._map(on_cpu)
        for x in (x for x in tensors if id(x) not in self):
            self[id(x)] = x.detach() if holders[id(x)] > 1 else x.detach().clone()
        return self

    def release(self) -> None:
        """Gives back the memory of those that were read. They can be read again."""
        if self._mapped is not None:
            self._mapped.madvise(mmap.MADV_DONTNEED)
            release_memory()

    def _map(self, tensors: list[Tensor]) -> None:
        with tempfile.TemporaryFile() as file:
            starts = []
            for x in tensors:
                starts.append(file.seek(-file.tell() % _ALIGNMENT, 1))
                file.write(x.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            self._mapped = mmap.mmap(file.fileno(), 0)
        for x, start in zip(tensors, starts, strict=True):
            self[id(x)] = torch.frombuffer(self._mapped, dtype=x.dtype, count=x.numel(), offset=start).view(x.shape)
