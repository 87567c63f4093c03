"""Calibration data, as calls of the model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import CalibrationError, CoreError
from core.graph.batches import non_finite_input
from core.graph.inputs import Inputs, float_type
from core.graph.runtime import GuardError

Batches = Iterable[Any]


def checked(model: nn.Module, calls: Iterable[Inputs]) -> Iterator[Inputs]:
    """The calls that hold samples. Raises if there is none, or if one holds NaN."""
    name, is_empty = type(model).__name__, True
    for index, inputs in enumerate(calls):
        if inputs.batch_size > 0:
            is_empty = False
            yield inputs
            # Afterwards, as a quantizer says more about where they came. A fixed scale or a tanh would hide them.
            if argument := non_finite_input(inputs):
                remedy = "Remove them from the data. The earlier scales are kept."
                raise CalibrationError(f"batch {index} holds NaN or infinity, in `{argument}`.", remedy, name)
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
    except GuardError as error:
        cause = f"batch {index}, of {_described(inputs)}, is unlike the example: {error.cause}"
        remedy = "Give the batches the example's form, or quantize the float model with an example like them."
        raise GuardError(cause, remedy, error.layer) from None
    except (CoreError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError) as error:
        cause = f"it fails on batch {index}, of {_described(inputs)}: {error}"
        raise CalibrationError(cause, _remedy(model, inputs), type(model).__name__) from error


def _described(inputs: Inputs) -> str:
    pairs = zip(inputs.tree.names, inputs.tensors, strict=True)
    return ", ".join(f"{tuple(x.shape)} of {x.dtype} for `{name}`" for name, x in pairs)


def _remedy(model: nn.Module, inputs: Inputs) -> str:
    dtype = float_type(model)
    if any(x.is_floating_point() and x.dtype != dtype for x in inputs.tensors):
        return f"Convert the data to the model's type, with `.to({dtype})`."
    return (
        "Pass batches of the shapes and types that the model runs on, with the batch first and an image's channels "
        "next. Single samples go in a DataLoader, and one pair of inputs and labels in a list: `[(x, y)]`."
    )


def progress_bar(items: Iterable[Any], description: str, unit: str, shown: bool, total: int | None = None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(items, desc=description, unit=unit, total=total, disable=not shown)
