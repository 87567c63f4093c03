"""Runs an exported file and holds it against the model."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import torch
from torch import Tensor, fx

from core.backend.report import Problem
from core.backend.verification.comparison import Difference, compare, differing, hidden_states
from core.errors import VerificationError
from core.graph.inputs import Inputs
from core.graph.isolation import has_own_code, release_memory
from core.graph.notes import notes
from core.graph.recording.execution import output_nodes
from core.graph.sites.preparation import Prepared
from core.nn.kernel import KERNEL, without_kernels

Batches = Iterable[Inputs]
Run = Callable[[Sequence[Tensor]], list[Tensor]]  # gives the file's outputs
Inspect = Callable[[Sequence[Tensor], Collection[str]], Mapping[str, Tensor]]  # and its values at these sites' keys

_LOOK_AHEAD = 3
_NOTABLE_SHARE = 0.01
_FEW = 5  # fewer moved codes than this say nothing about their share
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
        moved_share: On a grid of up to 8 bits, the largest share of one batch's codes that differed, if several did.
    """

    differing: int = 0
    max_difference: float = 0.0
    moved_share: float = 0.0

    @property
    def exact(self) -> bool:
        return self.differing == 0


@attrs.frozen
class Verification:
    """The record of a file that matched its model. One that does not match raises `VerificationError` instead.

    Float noise is measured: each operation that rounds is disturbed by up to 8 float32 epsilons, in 4 runs. A value may
    differ by 4 times the largest effect in its tensor, leaving aside values over 1,024 times its size.

    Attributes:
        exact: Whether every output was equal, bit for bit.
        executor: What ran the file.
        inputs: What it ran on.
        samples: How many samples that was.
        max_difference: The largest difference in an output. A code moved by float noise spreads through later layers.
        layers: By name, the layers at which the two are compared where outputs differ: quantizers and outputs.
        relative_difference: The same, as a share of that output's largest value in the batch.
    """

    exact: bool
    executor: str
    inputs: str
    samples: int
    max_difference: float
    layers: Mapping[str, LayerMatch] = attrs.field(repr=False)
    relative_difference: float = 0.0

    def __str__(self) -> str:
        inexact = f"up to float noise (outputs differ by {100 * self.relative_difference:.2g}% of their size at most)"
        match = "bit for bit" if self.exact else inexact
        return f"Verified {match} in {self.executor}, on {self.samples} samples: {self.inputs}."


def verify_file(
    prepared: Prepared,
    batches: Batches,
    drawn: Iterable[Batches],
    run: Run,
    inspect: Inspect,
    executor: str,
    description: str,
) -> Verification:
    """Compares a file with its model on the given `batches`, then on the first of each of `drawn` that suits it."""
    quantizers = [node for node, site in prepared.sites.items() if site.quantizes] + [*hidden_states(prepared)]
    outputs = output_nodes(prepared.trace.graph)
    copies = [site.layer for site in prepared.sites.values() if site.layer is not None]
    layers = {notes(node).name: LayerMatch() for node in (*quantizers, *outputs)}

    def examine(inputs: Inputs, expected: list[Tensor]) -> tuple[list[Difference], float, float]:
        """The differences, of which the last may be a fault, and the largest in an output: as it is, and relative."""
        release_memory()
        found = run(inputs.tensors)
        _require_faithful(prepared, inputs, expected, found)
        if all(map(_identical, found, expected)):
            return [], 0.0, 0.0
        at_outputs = dict(zip(outputs, found, strict=True))

        def compare_at(nodes: Iterable[fx.Node]) -> list[Difference]:
            by_key = {prepared.sites[node].key: node for node in nodes if node not in at_outputs}
            observed = {by_key[key]: x for key, x in inspect(inputs.tensors, by_key).items() if key in by_key}
            release_memory()
            differences = compare(prepared, inputs.cloned().tensors, observed | at_outputs)
            if not (differences[-1].fault and any(KERNEL in vars(layer) for layer in copies)):
                return differences
            with without_kernels(copies):  # this file, or this processor, may round in its own way
                return compare(prepared, inputs.cloned().tensors, observed | at_outputs)

        # Only quantized values are read out at first. Reading a float one would undo the executor's fusions.
        differences = compare_at(quantizers)
        if differences[-1].fault:
            finer = compare_at(prepared.sites)
            return finer if finer[-1].fault else differences, 0.0, 0.0
        gaps = [(a.double() - b.double())[differing(a, b)].abs() for a, b in zip(found, expected, strict=True)]
        sizes = [y.double().nan_to_num(0.0, 0.0, 0.0).abs() for y in expected]
        shares = [gap.max() / max(size.max(), gap.max()) for gap, size in zip(gaps, sizes, strict=True) if len(gap)]
        return differences, float(torch.cat(gaps).max()), float(max(shares))

    def cases(batch: Inputs) -> list[tuple[Inputs, list[Tensor]]]:
        return [(inputs, prepared.trace.run_model(inputs)) for inputs in prepared.pieces(batch)]

    def first_suitable(choices: Batches) -> list[tuple[Inputs, list[Tensor]]]:
        for batch in choices:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):  # the model refuses it
                if pairs := [pair for pair in cases(batch) if not any(y.isnan().any() for y in pair[1])]:
                    return pairs
        return []

    exact, samples, largest, relative = True, 0, 0.0, 0.0
    remaining = filter(None, itertools.chain(map(cases, batches), map(first_suitable, drawn)))
    for pieces in remaining:
        moved: Counter[fx.Node] = Counter()
        for inputs, expected in pieces:
            differences, gap, size = examine(inputs, expected)
            if differences and differences[-1].fault:  # other inputs may show that the fault starts earlier
                others = [examine(*more[0])[0] for more in itertools.islice(remaining, _LOOK_AHEAD)]
                raise _earliest_fault(prepared, [each for found in (differences, *others) for each in found], executor)
            exact, samples = exact and not differences, samples + inputs.batch_size
            largest, relative = max(largest, gap), max(relative, size)
            for each in differences:
                moved[each.node] += each.moved
                share = moved[each.node] / (each.size * len(pieces)) if each.moved and moved[each.node] >= _FEW else 0.0
                so_far = layers[notes(each.node).name]
                most = max(so_far.max_difference, each.largest), max(so_far.moved_share, share)
                layers[notes(each.node).name] = LayerMatch(so_far.differing + each.count, *most)
    return Verification(exact, executor, description, samples, largest, layers, relative)


def noise_warnings(prepared: Prepared, verification: Verification) -> list[Problem]:
    """Float noise is allowed. But where many values sit exactly on a boundary, it decides what the network computes."""
    usual = "Use `power_of_two=True` for its scale, and for the weights and the inputs of the layer before it."
    remedies = {
        site.name: "Its input has few levels, which fall on ties. Give that input 8 bits, or remove this quantizer."
        for site in prepared.sites.values()
        if site.quantizes and site.output_grid is not None and site.output_grid.dynamic
    }
    message = "float noise decides {:.1%} of its codes, so the file differs there."
    shares = {name: match.moved_share for name, match in verification.layers.items()}
    noisy = {name: message.format(share) for name, share in shares.items() if share > _NOTABLE_SHARE}
    return [Problem(name, cause, remedies.get(name, usual), "warning") for name, cause in noisy.items()]


def _earliest_fault(prepared: Prepared, differences: list[Difference], executor: str) -> VerificationError:
    order = list(prepared.trace.graph.nodes)
    first = min((each for each in differences if each.fault), key=lambda each: order.index(each.node))
    part = f"its `{notes(first.node).part}`: " if notes(first.node).part else ""
    return VerificationError(f"{part}{first.fault} The file ran in {executor}.", _REMEDY, notes(first.node).name)


def _require_faithful(prepared: Prepared, inputs: Inputs, expected: list[Tensor], found: list[Tensor]) -> None:
    """What the comparison of sites takes for granted: the graph is the model, and each output has one value."""
    trace = prepared.trace
    name = type(trace.model).__name__
    if len(found) != len(expected):
        raise VerificationError(f"the file has {len(found)} outputs, and the model {len(expected)}.", _REMEDY, name)
    if all(map(_identical, found, expected)):
        return
    if has_own_code(trace.model) and not trace.replays(inputs, expected):
        cause = "on some inputs the model does something other than it did on the example."
        raise VerificationError(cause, "Make `forward` in eval mode a pure function of its inputs.", name)
    first: dict[fx.Node, Tensor] = {}
    for node, value in zip(output_nodes(trace.graph), found, strict=True):
        if not _identical(first.setdefault(node, value), value):
            raise VerificationError("it is returned twice, and the file's copies differ.", _REMEDY, notes(node).name)


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and not torch.any(differing(a, b))
