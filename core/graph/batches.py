"""Reads data, in the forms in which users hold it, as calls of a model."""

import contextlib
import difflib
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from core.errors import ConfigError, warn
from core.graph.inputs import Inputs, refuse_packed, unwrap
from core.graph.isolation import eval_mode
from core.graph.module import traced_ranks
from core.quant.provisional import provisional_scales
from core.tensor.nesting import leaves

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_COLLATED = 32  # single samples to a batch


class Calls:
    """The calls that a loader, a dataset, a list of batches or a lone batch stands for, on the model's device.

    Labels, and keys that `forward` does not take, are left out. Making it may run the model once.

    Attributes:
        count: How many there are, if that is known.
    """

    def __init__(self, model: nn.Module, data: Any) -> None:
        self._model = model = unwrap(model)
        self._name, self._parameters = type(model).__name__, inspect.signature(model.forward).parameters
        self._device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        self._ranks, self._warned = traced_ranks(model), set[str]()
        self._items = [data] if self._is_one_batch(data) else _iterable(data)
        self._are_samples = _is_dataset(data) and not self._ranks and self._holds_samples(data)
        self.count: int | None = None
        with contextlib.suppress(TypeError):  # a loader over a stream has `__len__`, and raises from it
            self.count = len(self._items) if isinstance(self._items, Sized) and not _is_dataset(data) else None

    def __iter__(self) -> Iterator[Inputs]:
        for form, group in itertools.groupby(map(self._call_of, self._items), self._form_of_sample):
            if form is None:
                yield from group
            while form and (samples := [each.cloned() for each in itertools.islice(group, _COLLATED)]):
                yield _collated(samples)

    def _form_of_sample(self, inputs: Inputs) -> Any:
        """Equal for single samples that can be stacked, and None for a batch."""
        if self._are_samples or inputs.tensors[0].dim() + 1 == next(iter(self._ranks.values()), None):
            return inputs.tree.names, repr(inputs.tree.constants), [(x.shape, x.dtype) for x in inputs.tensors]
        return None

    @property
    def _needed(self) -> int:
        """How many items of a tuple are arguments. A traced model needs all the tensors that it was traced with."""
        traced = {re.split(r"[\[.]", name)[0] for name in self._ranks}
        positional = enumerate((p for p in self._parameters.values() if p.kind in _POSITIONAL), 1)
        return max((count for count, p in positional if p.default is p.empty or p.name in traced), default=0)

    def _call_of(self, batch: Any) -> Inputs:
        if isinstance(batch, nn.utils.rnn.PackedSequence):
            refuse_packed(batch, self._name)
        inputs = Inputs.bind(self._model, *self._arguments(batch))
        return inputs.to(self._device or inputs.tensors[0].device)

    def _arguments(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if isinstance(batch, Mapping):
            kept = self._keywords(batch)
            return (), kept if _holds_array(kept) else {key: _as_array(value) for key, value in kept.items()}
        if isinstance(batch, DataLoader | Dataset):
            remedy = "Pass it alone, or join several with `itertools.chain`."
            raise ConfigError(f"a batch is a whole {type(batch).__name__}.", remedy, self._name)
        if not isinstance(batch, tuple | list) or not batch or _is_numbers(batch):
            return (_as_array(batch),), {}
        if isinstance(batch[0], Mapping) and any(key in self._parameters for key in batch[0]):
            if len(batch) > 1 and all(isinstance(x, Mapping) and x.keys() == batch[0].keys() for x in batch):
                remedy = "Collate them into one dict of tensors, as a DataLoader does by default."
                raise ConfigError("a batch is a list of dicts.", remedy, self._name)
            return self._arguments(batch[0])
        if isinstance(batch[0], tuple | list) and self._needed != 1:
            return batch[0], {}
        return batch[: max(self._needed, 1)], {}

    def _keywords(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        kept = {key: value for key, value in batch.items() if takes_any or key in parameters}
        unfilled = [name for name, p in parameters.items() if name not in batch and p.kind is not p.VAR_KEYWORD]
        if missing := [name for name in list(parameters)[: self._needed] if name in unfilled and self._is_needed(name)]:
            cause = f"a batch has the keys {list(batch)}, and lacks `{missing[0]}`, which `forward` needs."
            remedy = "Name the keys after its parameters, or pass tuples. If it takes the dict whole, pass `(batch,)`."
            raise ConfigError(cause, remedy, self._name)
        for key in map(str, batch.keys() - parameters.keys() - self._warned):
            if like := _resembling(key, unfilled):
                self._warned.add(key)
                cause = f"the batches' key '{key}' is no parameter of `forward`, while `{like}` gets no value."
                warn(cause, f"Rename the key to '{like}', or take it out of the batches.", self._name)
        return kept

    def _is_needed(self, name: str) -> bool:
        return name in self._ranks or self._parameters[name].default is inspect.Parameter.empty

    def _is_one_batch(self, data: Any) -> bool:
        """A tensor or a dict is. So are a model's several inputs, and an input beside labels that cannot be one too."""
        if not isinstance(data, tuple | list):
            return isinstance(data, Mapping) or _is_array(data)
        if len(data) < 2 or not _is_array(data[1]):
            return len(data) == 2 and _is_array(data[0]) and not _holds_array(data[1]) and isinstance(data[1], Sized)
        first, second = data[:2]
        if not _is_array(first):
            counts = {x.shape[:1] for x in _arrays(first)}
            return bool(counts) and (self._needed > 1 or (len(data) == 2 and counts == {second.shape[:1]}))
        if self._needed > 1:
            forms = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in data}
            return len(data) == self._needed or len(forms) > 1
        if len(data) > 3 or first.shape[:1] != second.shape[:1]:
            return False
        if first.ndim != second.ndim or _is_float(first) != _is_float(second):
            return True
        return isinstance(data, tuple) and first.shape != second.shape and not self._runs(self._call_of(second))

    def _holds_samples(self, dataset: Any) -> bool:
        """Indexed items are single samples if the model runs on them so, and a stream's are batches if it does so."""
        stream = iter(self._items)
        head = list(itertools.islice(stream, 1))
        self._items = itertools.chain(head, stream)
        first = next(map(self._call_of, head), None)
        if first is None or first.tensors[0].dim() < 2:
            return True
        return not self._runs(first) if isinstance(dataset, IterableDataset) else self._runs(_collated([first]))

    def _runs(self, inputs: Inputs) -> bool:
        model = self._model
        with eval_mode(model), torch.no_grad(), provisional_scales(model, keep=False), contextlib.suppress(Exception):
            inputs.cloned().call(model)
            return True
        return False


def joined(calls: Sequence[Inputs]) -> Inputs:
    """The first call, with the samples of the later ones that have its form."""
    first = calls[0]

    def form(inputs: Inputs) -> Any:
        return inputs.tree.names, [(x.shape[1:], x.dtype) for x in inputs.tensors], inputs.batched

    alike = [each.tensors for each in calls if form(each) == form(first)]
    parts = zip(first.batched, *alike, strict=True)
    return first.replace([torch.cat(tensors) if is_batched else tensors[0] for is_batched, *tensors in parts])


def non_finite_input(inputs: Inputs) -> str | None:
    """The name of an input that holds NaN or infinity, other than the minus infinity of an attention mask."""
    for index, (name, x) in enumerate(zip(inputs.tree.names, inputs.tensors, strict=True)):
        if not x.isfinite().all():
            is_masked = x == -torch.inf
            if not (is_masked | (x.isfinite() if index else x == 0)).all():
                return name
    return None


def _iterable(data: Any) -> Iterable[Any]:
    if isinstance(data, str | bytes | os.PathLike):
        remedy = "Load the data, and pass its tensors, after the same tokenizer or transforms as in training."
        raise ConfigError(f"`batches` is text or a path: {str(data)[:60]!r}.", remedy)
    if isinstance(data, nn.Module) or (not isinstance(data, Iterable) and not hasattr(data, "__getitem__")):
        remedy = "Pass a data loader, a dataset or a list of batches."
        remedy += " If this function gives one, call it." if inspect.isroutine(data) else ""
        raise ConfigError(f"`batches` cannot be a {type(data).__name__}.", remedy)
    is_indexed = _is_dataset(data) or not isinstance(data, Iterable)
    if is_indexed and hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return map(data.__getitem__, range(len(data)))
    return data  # type: ignore[no-any-return]


def _is_dataset(data: Any) -> bool:
    """torch's, or one that a DataLoader would take for one."""
    is_indexed = hasattr(data, "__getitem__") and type(data).__name__.endswith("Dataset")
    return isinstance(data, Dataset) or is_indexed


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape") and not isinstance(value, np.generic)


def _arrays(value: Any) -> list[Any]:
    return list(filter(_is_array, leaves(dict(value) if isinstance(value, Mapping) else value)))


def _holds_array(value: Any) -> bool:
    return bool(_arrays(value))


def _is_float(array: Any) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else np.asarray(array).dtype.kind == "f"


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, int | float) for x in leaves(value))


def _as_array(value: Any) -> Any:
    """Lists of numbers, as a tokenizer gives them by default."""
    try:
        return np.array(value) if _is_numbers(value) else value
    except ValueError:
        remedy = "Pad them to one length. A tokenizer does with `padding=True, return_tensors='pt'`."
        raise ConfigError("a batch holds lists of different lengths.", remedy) from None


def _collated(samples: Sequence[Inputs]) -> Inputs:
    return samples[0].replace([torch.stack(each) for each in zip(*(x.tensors for x in samples), strict=True)])


def _resembling(key: str, names: Sequence[str]) -> str | None:
    """Such as `mask` or `attention_mask`, for "masks"."""
    by_stem = {
        stem: name for name in names for stem in (name.lower(), name.lower().rpartition("_")[2]) if stem != "ids"
    }
    stems = key.lower(), key.lower().rpartition("_")[2]
    close = [match for stem in stems for match in difflib.get_close_matches(stem, by_stem, n=1, cutoff=0.8)]
    return by_stem[close[0]] if close else None
