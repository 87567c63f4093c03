"""Gives each layer's inputs in turn, after the layers before it were changed, and what they were in float."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from core._torch import BatchNorm
from core.graph.inputs import Inputs
from core.nn.layer import Value
from core.nn.weighted import WeightedLayer
from core.ptq.holdout import Split
from core.ptq.originals import Originals
from core.ptq.ownership import reader_counts
from core.ptq.variations import varied

Block = tuple[str, ...]  # the paths of neighbouring layers


class Feed(ABC):
    """The calibration data, as each layer sees it. A layer must be left alone once a later one was asked for.

    Attributes:
        batches: Those to fit to, and then the held-out ones. `fit` and `held` are their indices. The first are listed
            again for each of their `variations`, which `batch` makes.
        variations_end: The time after which no more variations are taken.
        layers: The quantized layers with weights that the data reaches, by path, in the order in which they run.
        blocks: The same layers, in runs that are joined by few tensors, such as residual blocks.
    """

    layers: dict[str, WeightedLayer]
    blocks: list[Block]

    def __init__(self, model: nn.Module, data: Split, originals: Originals, cache_bytes: int) -> None:
        self.model, self.originals, self.cache_bytes = model, originals, cache_bytes
        self.batches: Sequence[Inputs] = [*data.fit * (1 + data.variations), *data.held]
        self.fit = range(len(self.batches) - len(data.held))
        self.variations, self.held = self.fit[len(data.fit) :], range(len(self.fit), len(self.batches))
        self.variations_end = math.inf
        self._holders = reader_counts(model)
        self._open: Block | None = None

    def again(self, data: Split) -> "Feed":
        """A new feed from the first layer on, for the same batches."""
        return type(self)(self.model, data, self.originals, self.cache_bytes)

    def batch(self, index: int) -> Inputs:
        return varied(self.batches[index], index) if index in self.variations else self.batches[index]

    def affordable(self) -> Iterator[int]:
        """Of `fit`. Variations end once the cache is full, or the time is up for those that it does not hold yet."""
        for index in self.fit:
            is_late = time.monotonic() >= self.variations_end and not self.is_waiting(index)
            if index in self.variations and (is_late or not self.is_waiting(index - 1)):
                return
            yield index

    @abstractmethod
    def inputs(self, path: str, index: int) -> Iterator[tuple[Value, Tensor]]:
        """For each call of the layer on this batch: its quantized input, and the float model's."""

    @abstractmethod
    def outputs(self, index: int, in_float: bool = False) -> list[Tensor]:
        """What the open block hands on for this batch. Gradients reach the block's own layers."""

    @abstractmethod
    def rewind(self) -> None:
        """Frees the cache."""

    def open(self, block: Block) -> None:
        """From now on, this block's layers may change again and again."""
        self._open = block

    @abstractmethod
    def is_waiting(self, index: int) -> bool:
        """Whether the cache holds this batch's activations."""

    def owns(self, tensor: Tensor | None) -> bool:
        """Whether this is a parameter that one layer alone reads, so that changing it changes nothing else."""
        return tensor is not None and self._holders[id(tensor)] == 1

    def norm_after(self, path: str) -> BatchNorm | None:
        """The batch norm that alone reads all of the layer's results."""
        return None
