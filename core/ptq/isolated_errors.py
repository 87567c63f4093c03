"""Measures the error at a model's outputs with only some of its quantizers at work."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from core.graph.inputs import Inputs
from core.nn import QuantEmbedding
from core.nn.bypass import Bypass, replaced
from core.nn.weighted import WeightedLayer
from core.ptq.outputs import energy, outputs_of, squared_errors
from core.ptq.stacks import answering, copied
from core.quant import Quantizer
from core.quant.provisional import quantizers_of
from core.tensor import Grid
from core.tensor.quant_tensor import exact, grid_of

_ON_THE_GRID = 1e-5  # a share of a weight's norm
_FEWEST_WEIGHTS = 16  # below which the extremes, which a scale may hit exactly, can be all of them


@attrs.define
class Energies:
    """Sums of squares: of the float outputs, of the whole model's error, and of the error of each group that ran."""

    signal: float = 0.0
    whole: float = 0.0
    groups: dict[Any, float] = attrs.field(factory=dict)


def isolated_errors(
    model: nn.Module, batches: Iterable[Inputs], groups: Mapping[Any, Collection[Quantizer]]
) -> Energies:
    """Each group is switched on in turn. Its quantizers use the grids that they have in the quantized model."""
    found, bypass = Energies(), Bypass(model)
    for index, inputs in enumerate(batches):
        with _watching(quantizers_of(model)) as contexts:
            whole = outputs_of(model, inputs, index)
        with bypass.of_all():
            run = _FloatRun(model, inputs, index)
            found.signal += energy(run.outputs)
            found.whole += float(squared_errors(whole, run.outputs).sum())
            for key, quantizers in groups.items():
                if active := {each: contexts[each] for each in quantizers if each in contexts}:
                    found.groups[key] = found.groups.get(key, 0.0) + run.error_with(active)
    return found


def already_rounded(model: nn.Module) -> list[str]:
    """The layers whose float weights lie on their grids, as after GPTQ. What their rounding cost cannot be told."""
    layers = [(path, x) for path, x in model.named_modules() if isinstance(x, WeightedLayer | QuantEmbedding)]
    return [
        path
        for path, x in layers
        if x.weight_quant is not None
        and x.weight.numel() >= _FEWEST_WEIGHTS
        and (exact(x.quant_weight()).to(x.weight.dtype) - x.weight).float().norm()
        < _ON_THE_GRID * x.weight.float().norm()
    ]


Context = tuple[Grid | None, Any]  # a call's `input_grid` and `min_scale`


@contextlib.contextmanager
def _watching(quantizers: Sequence[Quantizer]) -> Iterator[Mapping[Quantizer, list[Context]]]:
    """A bias's grid, for one, follows from those before it, which a float model lacks."""
    contexts: dict[Any, list[Context]] = defaultdict(list)

    def note(quantizer: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(("x", "input_grid"), args, strict=False)) | kwargs
        contexts[quantizer].append((given.get("input_grid") or grid_of(given["x"]), given.get("min_scale")))

    with contextlib.ExitStack() as hooks:
        for quantizer in quantizers:
            hooks.enter_context(quantizer.register_forward_pre_hook(note, with_kwargs=True))
        yield contexts


class _FloatRun:
    """Keeps the results of the layers with weights. Until a quantizer has rounded, a later run gets those at once."""

    def __init__(self, model: nn.Module, inputs: Inputs, index: int) -> None:
        self._call = functools.partial(outputs_of, model, inputs, index)
        self._layers = [x for x in model.modules() if isinstance(x, WeightedLayer) and not _holds_layers(x)]
        self._results: dict[Hashable, list[Any]] = defaultdict(list)

        def keep(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._results[layer].append(copied(result := forward(*args, **kwargs)))
            return result

        with answering(self._layers, keep):
            self.outputs = self._call()

    def error_with(self, contexts: Mapping[Quantizer, list[Context]]) -> float:
        has_rounded = False
        results = {x: iter(self._results[x]) for x in self._layers if contexts.keys().isdisjoint(x.modules())}

        def rounded(quantizer: Quantizer, calls: Iterator[Context], x: Any) -> Any:
            nonlocal has_rounded
            has_rounded = True
            return quantizer._quantized(x, *next(calls), relu=False)

        def recall(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs) if has_rounded else copied(next(results[layer]))

        with contextlib.ExitStack() as stack:
            stack.enter_context(answering([*results], recall))
            for quantizer, calls in contexts.items():
                stack.enter_context(replaced(quantizer, functools.partial(rounded, quantizer, itertools.cycle(calls))))
            return float(squared_errors(self._call(), self.outputs).sum())


def _holds_layers(layer: nn.Module) -> bool:
    return any(isinstance(each, WeightedLayer) for each in layer.modules() if each is not layer)
