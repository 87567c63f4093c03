"""Runs an exported file and holds it against the model."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import torch
from torch import Tensor, fx

from core.backend.comparison import Difference, compare, differing
from core.backend.preparation import Prepared
from core.errors import VerificationError
from core.graph.execution import output_nodes
from core.graph.inputs import Inputs

_REMEDY = (
    "If the model has changed since the export, export it again. If this is an ordinary torch operator, write it "
    "another way. Otherwise report it to the makers of the target; `verify=False` gives them the file to look at."
)


@attrs.frozen
class LayerMatch:
    """A layer's values in the file beside the model's, on equal inputs. Any difference here is float noise.

    Attributes:
        differing: How many values differed.
        max_difference: By how much at most.
    """

    differing: int = 0
    max_difference: float = 0.0

    @property
    def exact(self) -> bool:
        return self.differing == 0


@attrs.frozen
class Verification:
    """The record of a file that matched its model. One that does not match raises `VerificationError` instead.

    Attributes:
        exact: Whether every output was equal, bit for bit.
        executor: What ran the file.
        inputs: What it ran on.
        samples: How many samples that was.
        max_difference: The largest difference in an output. A code moved by float noise spreads through later layers.
        layers: By name, the layers at which the two are compared where outputs differ: quantizers and outputs.
    """

    exact: bool
    executor: str
    inputs: str
    samples: int
    max_difference: float
    layers: Mapping[str, LayerMatch] = attrs.field(repr=False)

    def __str__(self) -> str:
        match = (
            "bit for bit" if self.exact else f"up to float noise (outputs differ by {self.max_difference:.3g} at most)"
        )
        return f"Verified {match} in {self.executor}, on {self.samples} samples: {self.inputs}."


def verify_file(
    prepared: Prepared,
    batches: Iterable[Inputs],
    run: Callable[[Sequence[Tensor]], list[Tensor]],
    inspect: Callable[[Sequence[Tensor], Collection[str]], Mapping[str, Tensor]],
    executor: str,
    description: str,
) -> Verification:
    """`run` gives the file's outputs, and `inspect` its values at those of the sites' keys that it can see."""
    trace, sites = prepared.trace, prepared.sites
    outputs = output_nodes(trace.graph)
    quantizers = [node for node, site in sites.items() if site.quantizes]
    layers = {node.meta["name"]: LayerMatch() for node in (*quantizers, *outputs)}
    exact, samples, largest = True, 0, 0.0
    for inputs in batches:
        samples += inputs.batch_size
        expected, found = trace.run_model(inputs), run(inputs.tensors)
        _require_faithful(prepared, inputs, expected, found)
        if all(map(_identical, found, expected)):
            continue
        exact = False
        at_outputs = dict(zip(outputs, found, strict=True))
        differences = functools.partial(_differences, prepared, inputs, inspect, at_outputs)
        # Only quantized values are read out at first. Reading a float one would undo the executor's fusions.
        for difference in differences(quantizers):
            if difference.fault:
                culprit = next((finer for finer in differences(list(sites)) if finer.fault), difference)
                raise VerificationError(f"{culprit.fault} The file ran in {executor}.", _REMEDY, culprit.name)
            earlier = layers[difference.name]
            worst = max(earlier.max_difference, difference.largest)
            layers[difference.name] = LayerMatch(earlier.differing + difference.count, worst)
        gaps = [(a.double() - b.double()).abs().nan_to_num(0.0) for a, b in zip(found, expected, strict=True)]
        largest = max([largest, *[float(gap.max()) for gap in gaps if gap.numel()]])
    return Verification(exact, executor, description, samples, largest, layers)


def _differences(
    prepared: Prepared,
    inputs: Inputs,
    inspect: Callable[[Sequence[Tensor], Collection[str]], Mapping[str, Tensor]],
    at_outputs: dict[fx.Node, Tensor],
    nodes: list[fx.Node],
) -> list[Difference]:
    by_key = {prepared.sites[node].key: node for node in nodes if node not in at_outputs}
    observed = {by_key[key]: value for key, value in inspect(inputs.tensors, by_key).items() if key in by_key}
    return compare(prepared, inputs.cloned().tensors, observed | at_outputs)


def _require_faithful(prepared: Prepared, inputs: Inputs, expected: list[Tensor], found: list[Tensor]) -> None:
    """What the comparison of sites takes for granted: the graph is the model, and each output has one value."""
    trace = prepared.trace
    name = type(trace.model).__name__
    if len(found) != len(expected):
        raise VerificationError(f"the file has {len(found)} outputs, and the model {len(expected)}.", _REMEDY, name)
    if all(map(_identical, found, expected)):
        return
    if not trace.replays(inputs, expected):
        cause = "on some inputs the model does something other than it did on the example."
        raise VerificationError(cause, "Make `forward` in eval mode a pure function of its inputs.", name)
    first: dict[fx.Node, Tensor] = {}
    for node, value in zip(output_nodes(trace.graph), found, strict=True):
        if not _identical(first.setdefault(node, value), value):
            raise VerificationError("it is returned twice, and the file's copies differ.", _REMEDY, node.meta["name"])


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and not torch.any(differing(a, b))
