"""Calibration data, as calls of the model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import CalibrationError, CoreError
from core.graph.inputs import Inputs, each_batch

Batches = Iterable[Any]


def count_of(batches: Any) -> int | None:
    with contextlib.suppress(TypeError):  # a loader over a stream has `__len__`, and raises from it
        return len(each) if isinstance(each := each_batch(batches), Sized) else None
    return None


def calls(model: nn.Module, batches: Any) -> Iterator[Inputs]:
    """The batches that hold samples, on the model's device. It goes through `batches` once."""
    name, is_empty = type(model).__name__, True
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    for index, batch in enumerate(each_batch(batches)):
        inputs = Inputs.of_batch(model, batch)
        if inputs.batch_size > 0:
            is_empty = False
            yield inputs.to(device or inputs.tensors[0].device)
            # Afterwards, as a quantizer says more about where they came. A fixed scale or a tanh would hide them.
            if not all(bool(x.isfinite().all()) for x in inputs.tensors):
                remedy = "Remove them from the data. The earlier scales are kept."
                raise CalibrationError(f"batch {index} holds NaN or infinity.", remedy, name)
    if is_empty:
        remedy = "Pass at least one batch with samples in it. An iterator that was used up yields none."
        raise CalibrationError("there is no data to calibrate on.", remedy, name)


def first_calls(stream: Iterator[Inputs], limit: int) -> tuple[list[Inputs], Iterator[Inputs] | None]:
    """Copies of as many calls as fit in `limit` bytes, one at least, and the rest of the stream if there is any."""
    kept: list[Inputs] = []
    for inputs in stream:
        limit -= size_of(inputs.tensors)
        if limit < 0 and kept:
            return kept, itertools.chain([inputs], stream)
        kept.append(inputs.cloned())  # a loader may use its memory again
    return kept, None


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


@contextlib.contextmanager
def running(model: nn.Module, inputs: Inputs, index: int) -> Iterator[None]:
    """Explains a failure of the model on a batch."""
    try:
        yield
    except (CoreError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        shapes = ", ".join(str(tuple(x.shape)) for x in inputs.tensors)
        remedy = "Pass a list or a loader of batches that the model runs on. One pair goes in a list: `[(x, y)]`."
        cause = f"it fails on batch {index}, of {shapes}: {error}"
        raise CalibrationError(cause, remedy, type(model).__name__) from error


def progress_bar(items: Iterable[Any], description: str, unit: str, shown: bool, total: int | None = None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(items, desc=description, unit=unit, total=total, disable=not shown)
