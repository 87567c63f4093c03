"""Finds, without a graph, the linear layers whose inputs can be rescaled through a norm or a layer before them.

If dividing channel j of a source and multiplying column j of some layers changes nothing, then for any loss the sum
of parameter times gradient is the same on both sides. So one backward pass shows the candidates, whatever the code
between them does: attention, a gate's product, or a norm of the model's own. A run with large factors confirms them.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.errors import CoreError
from core.graph.inputs import Inputs
from core.graph.leaves import overrides_forward
from core.graph.randomness import kept_random_state
from core.nn import QuantLinear
from core.nn.composite import parameter_of
from core.nn.gain import ChannelGain
from core.ptq.outputs import float_tensors, outputs_of
from core.ptq.ownership import reader_counts
from core.ptq.regions import adapts
from core.quant import Quantizer
from core.quant.provisional import quantizers_of
from core.quant.quantizers import RuleQuantizer
from core.quant.snapshot import Snapshot
from core.tensor.quant_tensor import exact

_TOLERANCE = {torch.float16: 0.1, torch.bfloat16: 0.1}  # between two sums of parameter times gradient
_OCTAVES = 5  # of the trial's factors. Powers of two can be undone exactly


@attrs.frozen(eq=False)
class Pair:
    """A source, and the linear layers that read its channels.

    Attributes:
        source: A norm, a linear layer or a `ChannelGain`.
        rows: Which of its channels they are.
        channels: For each input of the sinks, its channel among those. Attention heads may share one.
    """

    source: Any
    rows: slice
    channels: Tensor
    sinks: tuple[Any, ...]

    @property
    def count(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def divided(self) -> list[Tensor]:
        return [x[self.rows] for x in _scaling(self.source)]

    def rescale(self, factors: Tensor) -> None:
        for x in self.divided:
            x /= factors.view(-1, *[1] * (x.dim() - 1))
        for sink in self.sinks:
            sink.weight.mul_(factors[self.channels])


def find_pairs(model: nn.Module, inputs: Inputs, done: Collection[str]) -> list[Pair]:
    """The quantizers must be bypassed, and each gain set. `done` are the paths of layers to leave out as sinks."""
    counts = reader_counts(model)

    def is_own(module: nn.Module) -> bool:
        held = (parameter_of(module, name) for name in ("weight", "bias"))
        return all(x is None or counts[id(x)] == 1 for x in held)

    linears = {
        x: path
        for path, x in model.named_modules()
        if isinstance(x, QuantLinear) and not overrides_forward(x, QuantLinear) and is_own(x) and _follows(x)
    }
    norms = [x for x in model.modules() if _is_norm(x) and is_own(x)]
    gains = [x for x in model.modules() if isinstance(x, ChannelGain)]
    if all(path in done for path in linears.values()):
        return []
    sources, groups = _charges(model, inputs, [*linears], [*norms, *gains])
    order = [*norms, *[x for x in linears if _has_row_scales(x)], *gains]
    pairs = []
    for sinks, charge in groups:
        found = (_match(x, sources[x], sinks, charge) for x in order if x in sources and x not in sinks)
        if all(linears[sink] not in done for sink in sinks) and (pair := next(filter(None, found), None)):
            pairs.append(pair)
    return _confirmed(model, inputs, pairs, _observed(model, inputs)) if pairs else []


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and not module._modules


def _follows(layer: QuantLinear) -> bool:
    """Whether its weight's scale will follow the rescaled weight."""
    quantizer = layer.weight_quant
    return quantizer is None or adapts(quantizer, any_format=True)


def _has_row_scales(layer: QuantLinear) -> bool:
    quantizer = layer.weight_quant
    return not isinstance(quantizer, RuleQuantizer) or quantizer.form.channels is not None


def _scaling(source: Any) -> list[Tensor]:
    tensors = [source.gain] if isinstance(source, ChannelGain) else [source.weight, getattr(source, "bias", None)]
    return [x for x in tensors if isinstance(x, Tensor)]


def _charges(
    model: nn.Module, inputs: Inputs, linears: Sequence[Any], others: Sequence[nn.Module]
) -> tuple[dict[nn.Module, Tensor], list[tuple[tuple[Any, ...], Tensor]]]:
    """The sums of value times gradient: for each source's channels, and for each group of layers with one input."""
    calls: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
    by_row: dict[nn.Module, Tensor] = {}
    by_column: dict[nn.Module, Tensor] = {}

    def note_gradient(layer: Any, x: Tensor, gradient: Tensor) -> None:
        x, gradient, weight = (
            x.reshape(-1, x.shape[-1]),
            gradient.reshape(-1, gradient.shape[-1]),
            layer.weight.detach(),
        )
        products = (gradient.mT @ x.to(gradient.dtype)).float().mul_(weight)
        of_bias = 0 if layer.bias is None else gradient.float().sum(0) * layer.bias.detach()
        by_row[layer], by_column[layer] = products.sum(1) + of_bias, products.sum(0)

    def note(layer: Any, args: Any, kwargs: Any, result: Any) -> Tensor:
        x, y = exact((*args, *kwargs.values())[0]).detach(), exact(result) + start
        calls.setdefault(layer, []).append(x)
        if y.requires_grad:
            y.register_hook(functools.partial(note_gradient, layer, x))
        return y.clone() if isinstance(result, Tensor) else type(result)(y.clone(), result.grid)  # type: ignore[no-any-return]

    start = torch.zeros((), requires_grad=True)
    small = {x: module for module in others for x in _scaling(module)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(learning_only(model, list(small)))
        for layer in linears:
            stack.enter_context(layer.register_forward_hook(note, with_kwargs=True, prepend=True))
        generator = torch.Generator("cpu").manual_seed(0)
        try:
            outputs = [y for y in outputs_of(model, inputs) if y.requires_grad]
            probes = [torch.randn(y.shape, generator=generator, device="cpu").to(y) * y.isfinite() for y in outputs]
            gradients = torch.autograd.grad(outputs, [start, *small], probes, allow_unused=True)[1:]
        except (RuntimeError, CoreError):  # the model has no gradient
            return {}, []
    for (x, module), gradient in zip(small.items(), gradients, strict=True):
        if gradient is not None:
            by_row[module] = by_row.get(module, 0) + x.detach().float() * gradient
    groups: list[list[Any]] = []
    for layer in (x for x in calls if len(calls[x]) == 1 and x in by_column):
        same = (group for group in groups[-4:] if _is_same(calls[group[0]][0], calls[layer][0]))
        if (group := next(same, None)) is None:
            groups.append(group := [])
        group.append(layer)
    return by_row, [(tuple(group), torch.stack([by_column[x] for x in group]).sum(0)) for group in groups]


def _is_same(a: Any, b: Any) -> bool:
    return a.shape == b.shape and torch.equal(a, b)


@contextlib.contextmanager
def learning_only(model: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """With gradients for these of the model's tensors alone. Afterwards, flags and gradients are as they were."""
    held = [(x, x.requires_grad, x.grad) for x in dict.fromkeys([*model.parameters(), *tensors])]
    chosen = set(map(id, tensors))
    try:
        for x, *_ in held:
            x.requires_grad_(id(x) in chosen).grad = None
        with torch.enable_grad():
            yield
    finally:
        for x, flag, gradient in held:
            x.requires_grad_(flag).grad = gradient


def _match(source: Any, rows: Tensor, sinks: tuple[Any, ...], columns: Tensor) -> Pair | None:
    """The sinks may read a part of a fused projection, or heads that grouped-query attention repeats."""
    count, inputs = len(rows), torch.arange(len(columns), device=columns.device)
    if count % len(inputs) == 0:
        layouts = [(slice(at, at + len(inputs)), inputs) for at in range(0, min(count, 4 * len(inputs)), len(inputs))]
    elif len(inputs) % count == 0 and isinstance(source, QuantLinear):
        heads = [size for size in range(2, count + 1) if count % size == 0]
        layouts = [(slice(0, count), inputs // (x * len(inputs) // count) * x + inputs % x) for x in heads]
    else:
        return None
    for part, channels in layouts:
        wanted = rows[part]
        miss = torch.zeros_like(wanted).index_add_(0, channels, columns.to(wanted)) - wanted
        if miss.norm() < _TOLERANCE.get(sinks[0].weight.dtype, 0.01) * wanted.norm():
            return Pair(source, part, channels, sinks)
    return None


def _observed(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """What must not change: the outputs in both modes, and the inputs of the quantizers whose scale cannot follow."""
    seen: list[Tensor] = []

    def note(quantizer: Quantizer, args: Any) -> None:
        seen.extend(x.clone() for x in float_tensors(args[0]))

    with contextlib.ExitStack() as stack:
        for quantizer in (each for each in quantizers_of(model) if not adapts(each, any_format=True)):
            stack.enter_context(quantizer.register_forward_pre_hook(note))
        seen += outputs_of(model, inputs)
        stack.callback(Snapshot((), model.buffers()).restore)
        stack.callback(model.eval)
        with contextlib.suppress(Exception), kept_random_state():  # training may need labels, or more samples
            seen += outputs_of(model.train(), inputs)
    return seen


def _confirmed(model: nn.Module, inputs: Inputs, pairs: list[Pair], wanted: list[Tensor]) -> list[Pair]:
    """By bisection, those with which the model computes the same."""
    generator, dtype = torch.Generator("cpu").manual_seed(0), pairs[0].sinks[0].weight.dtype
    reach = 1 if dtype == torch.float16 else _OCTAVES
    changed = [x for pair in pairs for x in (*pair.divided, *[sink.weight for sink in pair.sinks])]
    with contextlib.ExitStack() as undo:
        if dtype == torch.float16:  # it would lose the digits of small values
            undo.callback(Snapshot((), changed).restore)
        for pair in pairs:
            octaves = torch.randint(-reach, reach + 1, (pair.count,), generator=generator, device="cpu")
            pair.rescale(factors := torch.exp2(octaves.to(pair.channels.device)))
            undo.callback(pair.rescale, 1 / factors)
        found = _observed(model, inputs)
    limit = 100 * torch.finfo(dtype).eps if dtype in (torch.float32, torch.float64) else 0.02
    if len(found) == len(wanted) and all(map(functools.partial(_is_near, limit), found, wanted)):
        return pairs
    halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]) if len(pairs) > 1 else ()
    return [pair for half in halves for pair in _confirmed(model, inputs, half, wanted)]


def _is_near(limit: float, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b)[b.isfinite()].norm() <= limit * b[b.isfinite()].norm())
