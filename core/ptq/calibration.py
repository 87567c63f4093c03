"""Sets scales from data."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core.errors import CalibrationError, ConfigError, CoreError, warn
from core.graph.examples import remember_inputs
from core.graph.inputs import Inputs, unwrap
from core.quant import Quantizer


def calibrate(model: nn.Module, batches: Iterable[Any], *, progress: bool = True) -> None:
    """Sets, in place, every scale that comes from data. Earlier scales, learned ones included, are replaced.

    The model runs in eval mode, so batch norm's statistics stay as they are. An error or Ctrl-C changes nothing.

    Args:
        model: A model with quantized layers.
        batches: Tensors, `(input, label)` pairs or dicts of keywords. A lone tensor is one batch.
        progress: Whether to show a progress bar.
    """
    from tqdm.auto import tqdm

    model = unwrap(model)
    name = type(model).__name__
    quantizers = quantizers_of(model)
    if not quantizers:
        raise ConfigError("it has no quantizer to calibrate.", "Build it from the layers of `core.nn`.", name)
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    first: Inputs | None = None
    bar = tqdm(each_batch(batches), desc="Calibrating", unit="batch", disable=not progress)
    with bar, _restored_on_error(quantizers), _eval_mode(model), torch.no_grad(), calibrating(quantizers):
        for index, batch in enumerate(bar):
            inputs = Inputs.of_batch(model, batch)
            if inputs.batch_size > 0:
                inputs = inputs.to(device or inputs.tensors[0].device)
                _observe(model, inputs, index)
                first = first or inputs.cloned()
        if first is None:
            remedy = "Pass at least one batch with samples in it. An iterator that was used up yields none."
            raise CalibrationError("there is no data to calibrate on.", remedy, name)
    remember_inputs(model, first)
    with _eval_mode(model), torch.no_grad():
        first.call(model)  # layers remember their last input's grid, which was one batch's own until now
    unreached = [path for path, each in model.named_modules() if isinstance(each, Quantizer) and not each.calibrated]
    if unreached:
        remedy = "If they serve optional arguments of `forward`, pass the batches as dicts."
        warn(f"no data reached {', '.join(unreached)}, so they are still not calibrated.", remedy, name)


def _observe(model: nn.Module, inputs: Inputs, index: int) -> None:
    name = type(model).__name__
    try:
        inputs.cloned().call(model)
    except (CoreError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        shapes = ", ".join(str(tuple(x.shape)) for x in inputs.tensors)
        remedy = "Pass a list or a loader of batches that the model runs on. One pair goes in a list: `[(x, y)]`."
        raise CalibrationError(f"it fails on batch {index}, of {shapes}: {error}", remedy, name) from error
    # A fixed scale or a tanh at the input would have hidden these from the quantizers.
    if not all(bool(x.isfinite().all()) for x in inputs.tensors):
        remedy = "Remove them from the data. The earlier scales are kept."
        raise CalibrationError(f"batch {index} holds NaN or infinity.", remedy, name)


def each_batch(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        return [batches]
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise ConfigError(f"`batches` cannot be {batches!r}.", "Pass a data loader or a list of batches.")
    return batches  # type: ignore[no-any-return]


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


@contextlib.contextmanager
def calibrating(quantizers: Sequence[Quantizer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for quantizer in quantizers:
            stack.enter_context(quantizer.calibrating())
        yield


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _restored_on_error(quantizers: Sequence[Quantizer]) -> Iterator[None]:
    states = [copy.deepcopy(quantizer.state_dict()) for quantizer in quantizers]
    try:
        yield
    except BaseException:
        for quantizer, state in zip(quantizers, states, strict=True):
            quantizer.load_state_dict(state)
        raise
