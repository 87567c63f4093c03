"""Watches what each layer's quantizers do to real data."""

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.graph.inputs import Inputs
from core.graph.isolation import bare
from core.nn import QuantLayer
from core.nn.layer import SLOTS
from core.ptq.batches import running
from core.quant import Quantizer
from core.tensor import Grid, QuantTensor
from core.tensor.nesting import map_leaves
from core.tensor.quant_tensor import exact

_MOST_BINS = 256


@attrs.define
class Usage:
    """How a quantizer's values fall on its grid. Each of `counts` stands for the same number of codes."""

    grid: Grid
    counts: Tensor
    clipped: int = 0

    @property
    def clipped_share(self) -> float:
        return self.clipped / max(int(self.counts.sum()), 1)


@attrs.define
class Observed:
    """A layer's usage by slot, and the energies of its unquantized result and of what its quantizers change in that."""

    usages: dict[str, Usage] = attrs.field(factory=dict)
    signal: float = 0.0
    noise: float = 0.0

    @property
    def error(self) -> float:
        """The root of the noise's share."""
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf if self.noise else 0.0


def observe(model: nn.Module, batches: Iterable[Inputs]) -> dict[str, Observed]:
    """By path, the layers that quantized anything. `model` is a copy, and keeps the hooks."""
    found: dict[str, Observed] = {}
    callers: list[tuple[str, QuantLayer]] = []

    def note_codes(quantizer: Quantizer, args: tuple[Any, ...], result: QuantTensor) -> None:
        for path, layer in callers[-1:]:
            slot = next((name for name, child in layer.named_children() if child is quantizer), "quantizer")
            _count(found.setdefault(path, Observed()).usages, slot, exact(args[0]), result)

    def note_error(path: str, layer: QuantLayer, args: Any, kwargs: Any, result: Any) -> None:
        callers.pop()
        twin = bare(layer)
        for slot in SLOTS:
            if hasattr(twin, slot):
                setattr(twin, slot, None)
        args, kwargs = map_leaves(exact, (args, kwargs))
        with contextlib.ExitStack() as restore:  # a quantizer in a slot of the layer's own is not counted again
            restore.callback(callers.extend, list(callers))
            callers.clear()
            wanted = exact(twin(*args, **kwargs))
        if path in found and isinstance(wanted, Tensor):
            found[path].signal += float(wanted.double().square().sum())
            found[path].noise += float((exact(result).double() - wanted).square().sum())

    for path, module in model.named_modules():
        if isinstance(module, Quantizer):
            module.register_forward_hook(note_codes)
        elif isinstance(module, QuantLayer):
            name = path or type(module).__name__
            module.register_forward_pre_hook(functools.partial(lambda name, x, _: callers.append((name, x)), name))
            module.register_forward_hook(functools.partial(note_error, name), with_kwargs=True, prepend=True)
    for index, inputs in enumerate(batches):
        with running(model, inputs, index):
            inputs.cloned().call(model)
    return found


def _count(usages: dict[str, Usage], slot: str, x: Tensor, result: QuantTensor) -> None:
    grid, codes = result.grid, result.codes()
    codes_in_all = grid.max_code - grid.min_code + 1
    bins = 2 if grid.kind == "binary" else min(codes_in_all, _MOST_BINS)
    usage = usages.setdefault(slot, Usage(grid, torch.zeros(bins, dtype=torch.int64)))
    usage.counts += torch.bincount(
        (codes.flatten() - grid.min_code) * len(usage.counts) // codes_in_all, minlength=bins
    )
    if grid.kind == "int":
        unbounded = attrs.evolve(grid, bits=62, signed=True).encode(x)
        usage.clipped += int(((unbounded < grid.min_code) | (unbounded > grid.max_code)).sum())
