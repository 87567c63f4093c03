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
from core.nn import QuantLayer
from core.nn.kernel import without_kernels
from core.ptq.batches import running
from core.quant import Quantizer
from core.tensor import Grid, QuantTensor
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
    quantizers: set[Quantizer] = attrs.field(factory=set)
    signal: float = 0.0
    noise: float = 0.0

    @property
    def error(self) -> float:
        """The root of the noise's share."""
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf if self.noise else 0.0


def observe(model: nn.Module, batches: Iterable[Inputs]) -> dict[str, Observed]:
    """By path, the layers that quantized anything. `model` is a copy."""
    found: dict[str, Observed] = {}
    callers: list[tuple[str, QuantLayer]] = []

    is_repeat = False  # a layer runs once more after each call, with no rounding

    def note_caller(name: str, layer: QuantLayer, args: Any) -> None:
        callers.append((name, layer))

    def note_codes(quantizer: Quantizer, args: tuple[Any, ...], result: QuantTensor) -> QuantTensor:
        if is_repeat:
            return QuantTensor(exact(args[0]).to(exact(result).dtype), result.grid)
        for name, layer in callers[-1:]:
            slot = next((slot for slot, child in layer.named_children() if child is quantizer), "quantizer")
            _count(found.setdefault(name, Observed()).usages, slot, exact(args[0]), result)
            found[name].quantizers.add(quantizer)
        return result

    def note_error(layer: QuantLayer, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal is_repeat
        name, _ = callers.pop()
        if is_repeat or name not in found:
            return
        is_repeat = True
        wanted = exact(layer.forward(*args, **kwargs))
        is_repeat = False
        if isinstance(wanted, Tensor):
            found[name].signal += float(wanted.double().square().sum())
            found[name].noise += float((exact(result).double() - wanted).square().sum())

    with contextlib.ExitStack() as hooks, without_kernels(model.modules()):
        for path, module in model.named_modules():
            if isinstance(module, Quantizer):
                hooks.enter_context(module.register_forward_hook(note_codes))
            elif isinstance(module, QuantLayer):
                caller = functools.partial(note_caller, path or type(module).__name__)
                hooks.enter_context(module.register_forward_pre_hook(caller))
                hooks.enter_context(module.register_forward_hook(note_error, with_kwargs=True, prepend=True))
        for index, inputs in enumerate(batches):
            with running(model, inputs, index):
                inputs.cloned().call(model)
    return found


def _count(usages: dict[str, Usage], slot: str, x: Tensor, result: QuantTensor) -> None:
    grid, codes, (low, high) = result.grid, result.codes(), (result.grid.min_code, result.grid.max_code)
    if grid.minifloat is not None:  # from bit patterns to the order of their values
        sign, high = 2 ** (grid.bits - 1), int(grid.encode(torch.full_like(grid.scale, torch.inf)).max())
        codes, low = torch.where(codes < sign, codes, sign - codes), -high
    bins = min(high - low + 1, 2**grid.bits, _MOST_BINS)
    usage = usages.setdefault(slot, Usage(grid, torch.zeros(bins, dtype=torch.int64)))
    usage.counts += torch.bincount((codes.flatten() - low) * len(usage.counts) // (high - low + 1), minlength=bins)
    if grid.minifloat is not None:
        usage.clipped += int(((x / grid.scale).abs() > grid.minifloat.largest + grid.minifloat.widest_step / 2).sum())
    elif grid.is_uniform:
        unbounded = attrs.evolve(grid, bits=62, signed=True, overflow="saturate").encode(x)
        usage.clipped += int(((unbounded < low) | (unbounded > high)).sum())
