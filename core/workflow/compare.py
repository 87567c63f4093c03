"""Holds a quantized model, or its file, against a reference on the user's data."""

import inspect
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core._options import is_whole, require
from core._tables import as_text
from core.backend.artifact import Artifact
from core.backend.steps import saved_size
from core.backend.weights_manager import WeightsArtifact
from core.errors import ConfigError
from core.graph.batches import Calls
from core.graph.inputs import Inputs, unwrap
from core.graph.isolation import eval_mode
from core.graph.objects import contents
from core.graph.randomness import kept_random_state
from core.ptq.batches import running, size_of
from core.tensor.quant_tensor import plain

_SECONDS, _RUNS = 0.5, range(3, 101)  # for timing each side


@attrs.frozen(repr=False)
class Comparison:
    """What `core.compare` found. It prints as a table.

    Attributes:
        agreement: The share of top-1 choices that are the reference's, in the first output that has classes.
            None if no output has.
        sqnr: The ratio of signal to noise over all float outputs but losses, in dB. It is infinite if they are equal.
        samples: How many samples that was.
        size: The bytes of the candidate's file. It and the next three are None if the candidate is a model.
        latency: The median seconds that the file takes for one sample, or for its fixed batch.
        reference_size: The same for the reference. For a model, the bytes of its parameters and buffers.
        reference_latency: The same for the reference. For a model, in PyTorch.
        executors: What ran the reference, and the candidate.
    """

    agreement: float | None
    sqnr: float
    samples: int
    size: int | None = None
    latency: float | None = None
    reference_size: int | None = None
    reference_latency: float | None = None
    executors: tuple[str, str] = ("PyTorch", "PyTorch")

    def __repr__(self) -> str:
        agreement = "" if self.agreement is None else f"top-1 agreement {self.agreement:.1%}, "
        heading = f"On {self.samples} samples: {agreement}SQNR {self.sqnr:.1f} dB"
        if not (self.size and self.latency and self.reference_size and self.reference_latency):
            return heading
        rows = [
            ("Reference", self.executors[0], f"{self.reference_size:,}", f"{1e3 * self.reference_latency:.3g}"),
            ("Candidate", self.executors[1], f"{self.size:,}", f"{1e3 * self.latency:.3g}"),
            ("Ratio", "", f"{self.size / self.reference_size:.2f}", f"{self.latency / self.reference_latency:.2f}"),
        ]
        return f"{heading}\n{as_text(('', 'Run in', 'Bytes', 'Latency (ms)'), rows, numeric=(2, 3))}"


@torch.no_grad()
def compare(
    reference: nn.Module | Artifact,
    candidate: nn.Module | Artifact,
    batches: Iterable[Any],
    *,
    class_dim: int | None = None,
) -> Comparison:
    """Measures how closely `candidate` follows `reference` and, for a file, its size and latency.

    Args:
        reference: Usually the float model. A model runs in eval mode on its own device, and is left as it was.
        candidate: A quantized model, or what `core.export` returned.
        batches: As for `calibrate`. Use other data than you calibrated on.
        class_dim: The dimension of the classes. None is 1 for an image, and otherwise the last.
    """
    for name, side in (("reference", reference), ("candidate", candidate)):
        require(isinstance(side, nn.Module | Artifact), "compare", name, type(side), "a model or an `Artifact`")
        if isinstance(side, WeightsArtifact):
            cause = f"a file for '{side.manager.name}' is timed by its consumer's own tools."
            raise ConfigError(cause, "Pass the quantized model, whose weights the file holds.", "compare")
    require(class_dim is None or is_whole(class_dim), "compare", "class_dim", class_dim, "a dimension, or None")
    calls = (x for x in Calls(_reader(reference, candidate), batches) if x.batch_size)
    if (first := next(calls, None)) is None:
        raise ConfigError("there is no data to compare on.", "Pass at least one batch with samples in it.", "compare")
    first, tally = first.cloned(), _Tally(class_dim)
    with kept_random_state():
        for index, inputs in enumerate(itertools.chain([first], calls)):
            wanted, given = (_result(side, inputs, index) for side in (reference, candidate))
            if isinstance(wanted, Mapping) and isinstance(given, Mapping) and wanted.keys() == given.keys():
                given = [given[key] for key in wanted]
            tally.add(_tensors(wanted), _tensors(given), inputs.batch_size)
        found = Comparison(tally.agreeing / tally.choices if tally.choices else None, tally.sqnr, tally.samples)
        if not isinstance(candidate, Artifact):
            return found
        one = next(candidate._fitted(first.take(1)))
        names = [x.manager.executor if isinstance(x, Artifact) else "PyTorch" for x in (reference, candidate)]
        costs = *_size_and_latency(candidate, one), *_size_and_latency(reference, one)
    return Comparison(found.agreement, found.sqnr, found.samples, *costs, (names[0], names[1]))


@attrs.define
class _Tally:
    class_dim: int | None
    signal: float = 0.0
    noise: float = 0.0
    agreeing: int = 0
    choices: int = 0
    samples: int = 0

    @property
    def sqnr(self) -> float:
        if not self.noise or not self.signal:
            return -math.inf if self.noise else math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))

    def add(self, wanted: list[Tensor], found: list[Tensor], samples: int) -> None:
        shapes = [[tuple(y.shape) for y in side] for side in (wanted, found)]
        if shapes[0] != shapes[1] or not wanted:
            cause = f"the reference gives tensors of the shapes {shapes[0]}, and the candidate {shapes[1]}."
            raise ConfigError(cause, "Compare two forms of one model.", "compare")
        self.samples += samples
        pairs = list(zip(wanted, found, strict=True))
        floats = [(a.double(), b.double()) for a, b in pairs if a.is_floating_point()]
        for a, b in floats or [(a.double(), b.double()) for a, b in pairs]:
            counts = a.isfinite() | (a != b)  # a mask's equal infinities do not
            self.signal += float(a[counts].square().sum())
            self.noise += float((a - b)[counts].square().sum())
        for a, b in pairs:
            dim = (1 if a.dim() > 3 else -1) if self.class_dim is None else self.class_dim
            if not a.is_floating_point() or (a.dim() > max(dim, -dim - 1, 1) and a.shape[dim] > 1):
                agrees = a.argmax(dim) == b.argmax(dim) if a.is_floating_point() else a == b
                self.agreeing, self.choices = self.agreeing + int(agrees.sum()), self.choices + agrees.numel()
                return


class _FileInputs(nn.Module):
    """Stands for a file where a model is needed to read batches for."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        example = artifact._example.inputs
        given = example.tree.join(example.tensors)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return artifact.run(*args, **kwargs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        constants = {name: x for name, x in given.items() if x is None or isinstance(x, int | float | str)}
        required = [inspect.Parameter(name, kind) for name in given if name not in constants]
        fixed = [inspect.Parameter(name, kind, default=x) for name, x in constants.items()]
        vars(forward)["__signature__"] = inspect.Signature([*required, *fixed])
        self.forward = forward


def _reader(reference: Any, candidate: Any) -> nn.Module:
    """The side that takes the fewest arguments: a file, or else the candidate, which may be traced."""
    files = [side for side in (candidate, reference) if isinstance(side, Artifact)]
    return _FileInputs(files[0]) if files else candidate


def _bound(side: nn.Module | Artifact, inputs: Inputs) -> Inputs:
    """The same arguments, for this side's `forward` and on its device."""
    arguments = inputs.tree.join(inputs.tensors)
    if isinstance(side, Artifact):
        return inputs
    device = next((x.device for x in (*side.parameters(), *side.buffers())), torch.device("cpu"))
    has_names = arguments.keys() <= inspect.signature(unwrap(side).forward).parameters.keys()
    return Inputs.bind(side, *(((), arguments) if has_names else inputs.as_call(inputs.tensors))).to(device)


def _result(side: nn.Module | Artifact, inputs: Inputs, index: int) -> Any:
    if isinstance(side, Artifact):
        return side._outputs.join(side._outputs_on(inputs))
    model, inputs = unwrap(side), _bound(side, inputs)
    with eval_mode(model), running(model, inputs, index):
        return inputs.cloned().call(model)


def _tensors(result: Any) -> list[Tensor]:
    """On the CPU, and without a scalar such as a loss, unless there is nothing else."""
    tensors = [y.cpu() for y in map(plain, contents(result)) if isinstance(y, Tensor)]
    return [y for y in tensors if y.dim()] or tensors


def _size_and_latency(side: nn.Module | Artifact, inputs: Inputs) -> tuple[int, float]:
    if isinstance(side, Artifact):
        run, tensors = side.manager.executor_for_timing(side.model), next(side._fitted(inputs)).tensors
        return saved_size(side.manager, side.model), _latency(lambda: run(*tensors))
    model, inputs = unwrap(side), _bound(side, inputs)
    with eval_mode(model):  # reading a result waits for the device
        seconds = _latency(lambda: [y.cpu() for y in contents(inputs.cloned().call(model)) if isinstance(y, Tensor)])
    return size_of((*model.parameters(), *model.buffers())), seconds


def _latency(run: Callable[[], Any]) -> float:
    run()
    times: list[float] = []
    while len(times) < _RUNS[0] or (len(times) < _RUNS[-1] and sum(times) < _SECONDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
