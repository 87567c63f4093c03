"""Losses that pull learned bit widths down."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from core._options import require
from core.errors import ConfigError
from core.graph.inputs import unwrap
from core.graph.isolation import isolated
from core.graph.sites.costs import FLOAT_BITS, products_of
from core.graph.sites.preparation import described
from core.graph.sites.site import Site, layer_tensors
from core.nn import QuantLayer
from core.nn.activation import ActivationLayer
from core.quant import Quantizer
from core.quant.learned_bits import SizedQuantizer, learning_bits
from core.quant.provisional import quantizers_of
from core.quant.quantizers import BiasQuantizer
from core.tensor import Grid
from core.tensor.quant_tensor import grid_of


class _Width(NamedTuple):
    """`extra` more bits than the widest of `sources` has."""

    extra: int
    sources: tuple[SizedQuantizer, ...] = ()


_Term = tuple[int, tuple[_Width, ...]]  # a count, and the widths whose product it weighs


class BitWidthLoss:
    """Means of a model's bit widths, each weighed by what it costs. Add any, times a factor, to the task's loss.

    Widths that are not learned count too, as constants. The sizes are measured once, here, so a call runs no layer.

    Args:
        model: A float32 model with `LearnedBits`. It need not be calibrated, and is left as it was.
        example: As for `export`.
    """

    def __init__(self, model: nn.Module, example: Any = None) -> None:
        model = unwrap(model)
        self._model, self._name = model, type(model).__name__
        self._learning = list(learning_bits(model).values())
        if not self._learning:
            raise ConfigError("none of its bit widths is learned.", "Use specs as `Int(LearnedBits(8))`.", self._name)
        with isolated():
            prepared = described(model, example)
            pairs = zip(quantizers_of(prepared.trace.model), quantizers_of(model), strict=True)
            own = {twin: each for twin, each in pairs if isinstance(each, SizedQuantizer) and each.learned_bits}
            self._terms = _measured(prepared.sites.values(), own, prepared.example.inputs.batch_size)

    def weights(self) -> Tensor:
        """The mean width of the quantized weights and biases, by their number. An `IntBias` is left out."""
        return self._mean("weights")

    def activations(self) -> Tensor:
        """The mean width of the quantized activations, by their number."""
        return self._mean("activations")

    def operations(self) -> Tensor:
        """The mean of input bits x weight bits over all multiplications: `summary`'s bit operations for each."""
        return self._mean("operations")

    def freeze(self, frozen: bool = True) -> None:
        """Holds the widths, so that the weights can settle on the final ones. The model's checkpoints keep that."""
        require(isinstance(frozen, bool), "freeze", "frozen", frozen, "True or False")
        for quantizer in learning_bits(self._model).values():
            quantizer.freeze(frozen)

    def _mean(self, kind: str) -> Tensor:
        if list(learning_bits(self._model).values()) != self._learning:
            raise ConfigError("its quantizers were replaced after the loss was built.", "Build a new one.", self._name)
        terms = self._terms[kind]
        if not any(width.sources for _, widths in terms for width in widths):
            raise ConfigError(f"no learned width bears on its {kind}.", "Leave out this loss.", self._name)
        now, count = {each: each.width() for each in self._learning}, sum(count for count, _ in terms)
        total: Any = 0.0
        for size, widths in terms:
            term: Any = size / count
            for extra, sources in widths:
                widest = functools.reduce(torch.maximum, map(now.__getitem__, sources)) if sources else 0
                term = term * (extra + widest)
            total = total + term
        assert isinstance(total, Tensor)
        return total


def _measured(sites: Iterable[Site], own: dict[Quantizer, SizedQuantizer], samples: int) -> dict[str, list[_Term]]:
    """`own` gives the model's quantizer for each of the copy's that learns its width."""

    def width(grid: Grid | None, quantizers: Iterable[Any]) -> _Width:
        if grid is None:
            return _Width(FLOAT_BITS)
        sources = tuple(dict.fromkeys(own[each] for each in quantizers if each in own))
        return _Width(grid.bits - max((int(each.width()) for each in sources), default=0), sources)

    stored: dict[Any, _Term] = {}
    terms: dict[str, list[_Term]] = {"activations": [], "operations": []}
    upstream: dict[Site | None, list[Any]] = {}  # the quantizers on whose widths a site's result depends
    for site in sites:
        layer, constants = site.layer, layer_tensors(site)
        before = [each for producer in site.producers for each in upstream.get(producer, ())]
        if isinstance(layer, ActivationLayer) and site.quantizes and site.output_shape is not None:
            upstream[site] = [layer.act_quant]
            terms["activations"].append((site.output_shape.numel(), (width(site.output_grid, upstream[site]),)))
        elif site.output_grid is not None or site.output_shape is None:
            upstream[site] = list(dict.fromkeys(before))
        widths = {kind: width(grid_of(x), [getattr(layer, f"{kind}_quant", None)]) for kind, x in constants.items()}
        for kind, x in constants.items():
            quantizer = getattr(layer, f"{kind}_quant", None) if isinstance(layer, QuantLayer) else None
            if grid_of(x) is not None and not isinstance(quantizer, BiasQuantizer):
                source = getattr(layer, kind, None)  # tied weights count once
                key = id(source) if isinstance(source, nn.Parameter) else (site.name, kind)
                stored[key] = x.numel(), (widths[kind],)
        if products := products_of(site, samples):
            factors = width(site.input_grids[0], before), widths.get("weight", _Width(FLOAT_BITS))
            terms["operations"].append((products, factors))
    return terms | {"weights": list(stored.values())}
