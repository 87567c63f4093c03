"""Finds the quantizers that destroy a part of their tensor, or leave half of their codes unused.

A part is lost if it is so much smaller than the rest that it rounds to zero. Nearly dead channels do so too, and
harmlessly. So the model runs without rounding, with and without each lost part, to see if it matters.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from core.graph.batches import joined
from core.graph.inputs import Inputs
from core.graph.objects import contents
from core.nn import QuantCat, QuantEltwiseAdd, QuantLayer
from core.nn.kernel import without_kernels
from core.nn.weighted import WeightedLayer
from core.quant import Quantizer
from core.quant.accumulators import accumulator_bits_of
from core.quant.quantizers import RuleQuantizer
from core.quant.snapshot import Snapshot
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact, plain

_VALUES, _MOST_SAMPLES = 1 << 16, 32  # of the inputs on which it looks
_FEW = 8  # fewer values than this say nothing about a channel
LEAST_SAMPLES = _FEW
_SMALL = 1 / 16  # of a grid's range. That larger values are lost is the price of few bits, and no accident
_HARMFUL = 0.25  # a relative change in an output
_MOST_RUNS = 24
_LARGE_WEIGHT = 1 << 16  # with a scale for each channel, a larger one is not worth the time
_NARROW_BITS = 6  # up to here, a wasted sign bit matters

_WEIGHT = "weight_quant"

_REMEDIES = {
    QuantCat: "Return the parts separately, or give them like sizes before the `cat` and scale them back afterwards.",
    QuantEltwiseAdd: "Give the two inputs like sizes: for an attention mask, fill with -30 rather than -1e4.",
    QuantLayer: "Give its parts like sizes, or clip its outliers with `scale=Percentile(99.9)`.",
}
_WEIGHTS = (
    "If the target allows, use `per_channel=True`. Else give the layer's inputs like sizes, and its outputs too, or "
    "split it into two layers."
)
_LIMITED = "`accumulator_bits` has widened that scale. Raise it, or give the layer's input fewer bits."
_OFFSET = "Subtract the mean before it, and let the weights or the bias make up for that."
_IN_FLOAT = " If the target allows, leave it in float: set this quantizer to None, in the layer or in `overrides`."
_UNSIGNED = "If the target takes it, give this quantizer `Int(bits, signed=False)`, in the layer or in `overrides`."


class Loss(NamedTuple):
    layer: str
    cause: str
    remedy: str


def sample_count(model: nn.Module, inputs: Inputs, is_real_data: bool) -> int:
    """How many samples like these are worth looking at. After a global pool, a channel has one value for each."""
    shares_scale = any(isinstance(x, QuantCat) and (x.input_quant or x.output_quant) for x in model.modules())
    fitting = _VALUES * inputs.batch_size // max(sum(x.numel() for x in inputs.tensors), 1)
    return min(max(fitting, LEAST_SAMPLES if is_real_data or shares_scale else 1), _MOST_SAMPLES)


def find_losses(
    model: nn.Module, calls: Sequence[Inputs], is_real_data: bool, may_be_unsigned: bool = True
) -> list[Loss]:
    """Call it in eval mode, without gradients.

    Args:
        model: It is left as it was.
        calls: The first few samples are used.
        is_real_data: If not, a tensor that stays far below its quantizer's range says nothing.
        may_be_unsigned: False if the real data is known to be negative at times, whatever these inputs are.
    """
    inputs = joined(calls[: math.ceil(LEAST_SAMPLES / calls[0].batch_size)])
    probe = _Probe(model, inputs.take(min(inputs.batch_size, sample_count(model, inputs, is_real_data))), is_real_data)
    if not probe.starts():  # the model takes only whole batches
        probe = _Probe(model, calls[0], is_real_data)
        if not probe.starts():
            return []
    found = [probe.loss_at(path, change) for path, change in probe.culprits(list(probe.lost))]
    for path, grid in probe.never_negative.items() if may_be_unsigned else ():
        if grid is not None:
            codes = f"{grid.max_code + 1} of its {2**grid.bits} codes"
            cause = f"it is signed, but none of the values that it met is negative, so it uses at most {codes}."
            found.append(Loss(path, cause, _UNSIGNED))
    return found


class _Probe:
    """Runs the model without rounding, less the lost parts at some quantizers.

    Attributes:
        lost: By the path of a quantizer that loses a part: that part's share, its largest value, and the grid's.
        never_negative: The grid of each narrow signed quantizer that met no negative value, and None for others.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, is_real_data: bool) -> None:
        self._model, self._inputs, self._is_real_data = model, inputs, is_real_data
        self._quantizers = {
            path: module
            for path, module in model.named_modules()
            if isinstance(module, Quantizer)
            and path.endswith(("input_quant", "act_quant", "output_quant", _WEIGHT))
            and not _is_safe(module, model.get_submodule(path.rpartition(".")[0]))
        }
        self._crowded: set[str] = set()
        self.lost: dict[str, tuple[float, float, float]] = {}
        self.never_negative: dict[str, Grid | None] = {}
        self._reference: list[Tensor] = []
        self._runs = 0

    def starts(self) -> bool:
        with contextlib.suppress(Exception):
            self._reference = self._run(()) if self._quantizers else []
            return True
        return False

    def culprits(self, paths: Sequence[str]) -> Iterator[tuple[str, float]]:
        """Those whose loss alone changes an output, and by how much. It bisects."""
        change = self._change(paths) if paths and self._runs < _MOST_RUNS else 0.0
        if change > _HARMFUL and len(paths) > 1:
            yield from self.culprits(paths[: len(paths) // 2])
            yield from self.culprits(paths[len(paths) // 2 :])
        elif change > _HARMFUL and not self._change(()):  # a model that draws random numbers changes by itself
            yield paths[0], change

    def loss_at(self, path: str, change: float) -> Loss:
        share, small, large = self.lost[path]
        layer = self._model.get_submodule(path.rpartition(".")[0])
        if path in self._crowded:
            cause = f"its scale spans values up to {large:.3g}, but they lie within {small:.3g} of each other"
            cause += f", and use {share:.1%} of its codes. That alone changes a part of the output by {change:.0%}."
            return Loss(path, cause, _OFFSET + _IN_FLOAT)
        cause = (
            f"its scale spans values up to {large:.3g}, so {share:.0%} of its tensor, with values up to {small:.3g}, "
            f"rounds to zero. That alone changes a part of the output by {change:.0%}."
        )
        remedy = next((text for kind, text in _REMEDIES.items() if isinstance(layer, kind)), _REMEDIES[QuantLayer])
        if path.endswith(_WEIGHT):
            return Loss(path, cause, _LIMITED if accumulator_bits_of(layer.weight_quant) else _WEIGHTS)
        return Loss(path, cause, remedy + _IN_FLOAT)

    def _change(self, paths: Collection[str]) -> float:
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # outputs whose shapes depend on values
            return max(map(_relative_change, self._run(paths), self._reference), default=0.0)
        return 0.0

    def _run(self, losing: Collection[str]) -> list[Tensor]:
        layers = [layer for layer in self._model.modules() if isinstance(layer, QuantLayer)]
        with contextlib.ExitStack() as undo:
            undo.enter_context(without_kernels(layers))
            undo.callback(Snapshot((), (), layers).restore)  # a layer notes its last input
            for path, quantizer in self._quantizers.items():
                undo.enter_context(quantizer.register_forward_hook(functools.partial(self._pass, path, losing)))
            result = self._inputs.cloned().call(self._model)
        self._runs += 1
        return [y.float() for y in map(plain, contents(result)) if isinstance(y, Tensor) and y.numel()]

    def _pass(self, path: str, losing: Collection[str], _: nn.Module, args: Any, result: QuantTensor) -> QuantTensor:
        grid, rounded = result.grid, exact(result)
        is_weight = path.endswith(_WEIGHT)
        is_skipped = is_weight and not grid.per_tensor and rounded.numel() > _LARGE_WEIGHT
        if not grid.is_uniform or grid.block or grid.dynamic or not rounded.numel() or is_skipped:
            return result
        x = exact(args[0]).to(rounded.dtype)
        if not self._runs:
            self._note(path, x, rounded, grid)
        elif path in losing:
            x = rounded if path in self._crowded else x.masked_fill(_lost_part(x, rounded, grid, is_weight), 0.0)
        return QuantTensor(x, grid, None if result.dtype == x.dtype else result.dtype)

    def _note(self, path: str, x: Tensor, rounded: Tensor, grid: Grid) -> None:
        (low, high), reach = map(float, x.aminmax()), _reach(grid)
        is_weight = path.endswith(_WEIGHT)
        is_fair = self._is_real_data or is_weight or max(-low, high) > reach / 4
        if not is_weight and grid.signed and grid.zero_point is None and grid.bits <= _NARROW_BITS:
            is_wasted = is_fair and 0 <= low < high and x.numel() >= 4 * _FEW
            self.never_negative[path] = self.never_negative.get(path, grid) if is_wasted else None
        if is_fair and not is_weight and 0 < high - low < _SMALL * max(low, -high) and x.numel() >= _FEW:
            self._crowded.add(path)
            self.lost[path] = len(rounded.unique()) / 2**grid.bits, high - low, reach
        elif is_fair and (part := _lost_part(x, rounded, grid, is_weight)).any():
            self.lost[path] = int(part.sum()) / x.numel(), float((x * part).nan_to_num().abs().max()), reach


def _is_safe(quantizer: Quantizer, layer: Any) -> bool:
    """Whether its format shows that `_pass` would skip it. A model with only such, as a language model, is not run."""
    if not isinstance(quantizer, RuleQuantizer):
        return False
    form, is_weight = quantizer.form, isinstance(layer, WeightedLayer) and quantizer is layer.weight_quant
    is_large = is_weight and (form.channels or 1) > 1 and layer.weight.numel() > _LARGE_WEIGHT
    return bool(is_large or form.minifloat or form.dynamic or (form.blocks and form.blocks.size))


def _reach(grid: Grid) -> float:
    return max(map(abs, grid.step_range)) * float(grid.scale.max())


def _lost_part(x: Tensor, rounded: Tensor, grid: Grid, is_weight: bool) -> Tensor:
    """Where small values round to zero, if most of the tensor's do, or nearly all of a slice's."""
    is_nonzero = x != 0
    is_lost = (rounded == 0) & is_nonzero & (x.abs() < _SMALL * _reach(grid))
    if int(is_lost.count_nonzero()) > max(int(is_nonzero.count_nonzero()) / 2, _FEW):
        return is_lost
    part, lost, nonzero = torch.zeros_like(is_lost), is_lost.float(), is_nonzero.float()
    for others in _slicings(x):
        count = lost.sum(others, keepdim=True)
        part |= (count >= (2 if is_weight else _FEW)) & (count > 0.9 * nonzero.sum(others, keepdim=True))
    return part & is_lost


def _slicings(x: Tensor) -> list[list[int]]:
    """For each dimension along which tensors are commonly joined, all the others."""
    dims = {0, 1, x.dim() - 1} if x.dim() > 1 else ()
    return [[other for other in range(x.dim()) if other != dim] for dim in dims]


def _relative_change(found: Tensor, reference: Tensor) -> float:
    """That of the whole output, or of a channel that has become a constant, or mostly zeros."""
    gap, size = ((found - reference).nan_to_num(0.0, 0.0, 0.0).abs(), reference.nan_to_num(0.0, 0.0, 0.0).abs())
    changes = [gap.norm() / size.norm()]
    for others in _slicings(gap):
        is_flat = (found.amax(others) == found.amin(others)) & (reference.amax(others) > reference.amin(others))
        count = torch.where(is_flat, (size > 0).sum(others), ((found == 0) & (size > 0)).sum(others))
        is_hit = (count >= _FEW) & (count > 0.75 * (size > 0).sum(others))
        changes.append((is_hit * gap.sum(others) / size.sum(others)).nan_to_num(0.0, 0.0).max())
    return float(torch.stack(changes).nan_to_num(0.0, 0.0).max())
