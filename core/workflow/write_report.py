"""One HTML page on what quantization did."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from core._files import PathLike, require_writable, write_whole
from core._options import is_whole, require, strict_keywords
from core.errors import ConfigError, TraceError, UnsupportedError
from core.graph.batches import Calls, non_finite_input
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, isolated
from core.nn.kernel import without_kernels
from core.ptq.holdout import count_of, first_samples
from core.ptq.sensitivities import Sensitivity, measured
from core.workflow.observation import observe
from core.workflow.report_page import page
from core.workflow.summary import summary


@strict_keywords
def write_report(model: nn.Module, batches: Iterable[Any], path: PathLike, *, samples: int = 32) -> Sensitivity:
    """Writes the whole model's error, what each layer adds to it, and each layer's formats, cost and histograms.

    Args:
        model: A trained or calibrated model. It is left as it was.
        batches: As for `calibrate`. All of them serve the histograms.
        path: Where to save the page.
        samples: How many of the first samples the errors at the output are measured on. Each layer takes about half
            a run of the model on them.

    Returns:
        As `ptq.sensitivity`, but for each layer, with all its quantizers at once.
    """
    require(is_whole(samples) and samples > 0, "write_report", "samples", samples, "a whole number from 1 up")
    require_writable(path)
    with isolated():
        copy, costs = eval_copy(model), None
        name, stream = type(copy).__name__, _calls(copy, batches)
        head = _head(stream, samples)
        if not head:
            raise ConfigError("there is no data to report on.", "Pass at least one batch with samples in it.", name)
        layers = observe(copy, itertools.chain(head, stream))
        if not layers:
            raise ConfigError("nothing in it is quantized.", "Pass a model with the layers of `core.nn`.", name)
        few = first_samples(copy, head, samples)
        with without_kernels(copy.modules()):
            harm = measured(copy, few, {layer: [*each.quantizers] for layer, each in layers.items()})
        with contextlib.suppress(TraceError, UnsupportedError):  # the page then says that the costs are missing
            costs = summary(model, head[0].as_example())
    write_whole(path, page(name, layers, harm, count_of(few), costs).encode())
    return harm


def _head(stream: Iterator[Inputs], samples: int) -> list[Inputs]:
    head: list[Inputs] = []
    while count_of(head) < samples and (inputs := next(stream, None)) is not None:
        head.append(inputs.cloned())
    return head


def _calls(model: nn.Module, batches: Iterable[Any]) -> Iterator[Inputs]:
    for index, inputs in enumerate(Calls(model, batches)):
        if non_finite_input(inputs):
            raise ConfigError(f"batch {index} holds NaN or infinity.", "Remove them.", type(model).__name__)
        if inputs.batch_size:
            yield inputs
