"""Switches quantizers off for a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from core._torch import comes_from
from core.kernels import wide_dtype
from core.quant import Quantizer
from core.quant.provisional import quantizers_of
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact, plain

_FINE_BITS = 25  # with a sign, the digits of a float32


class Bypass:
    """Lets a model's quantizers hand their tensors on as they are. They keep their state, and learn nothing.

    Code of the user's may expect a QuantTensor. If there is such code, it gets one, on a grid as fine as float32.
    """

    def __init__(self, model: nn.Module) -> None:
        self._quantizers = quantizers_of(model)
        modules = [each for each in model.modules() if not isinstance(each, Quantizer)]
        foreign = [x for x in modules if not (comes_from(type(x), "core", "torch.nn") or "_origins" in vars(x))]
        holds_one = any(isinstance(child, Quantizer) for each in foreign for child in each.children())
        is_given_one = foreign and any(getattr(each, "return_quant_tensor", False) for each in modules)
        self._stand_in = _on_a_fine_grid if holds_one or is_given_one else plain

    def of(self, quantizers: Iterable[Quantizer]) -> contextlib.AbstractContextManager[None]:
        return _standing_in(dict.fromkeys(quantizers, self._stand_in))

    def of_all(self) -> contextlib.AbstractContextManager[None]:
        return self.of(self._quantizers)


def replaced(quantizer: Quantizer, stand_in: Callable[[Any], Any] | None) -> contextlib.AbstractContextManager[None]:
    """For a while, `stand_in` gives the quantizer's results. None switches it on again inside a bypass."""
    return _standing_in({quantizer: stand_in})


@contextlib.contextmanager
def _standing_in(stand_ins: dict[Quantizer, Any]) -> Iterator[None]:
    before = {each: each._bypass for each in stand_ins}
    try:
        _set(stand_ins)
        yield
    finally:
        _set(before)


def _set(stand_ins: dict[Quantizer, Any]) -> None:
    for quantizer, stand_in in stand_ins.items():
        vars(quantizer)["_bypass"] = stand_in
        if stand_in is None:
            del vars(quantizer)["_bypass"]


def _on_a_fine_grid(x: Any) -> QuantTensor:
    wide = exact(x).to(wide_dtype(x.dtype))
    peak = wide.detach().abs().nan_to_num(0.0, 0.0).amax() if wide.numel() else wide.new_ones(())
    scale = torch.exp2(peak.clamp(min=2.0**-30).log2().floor() + 2 - _FINE_BITS)
    return QuantTensor(wide, Grid(scale=scale, bits=_FINE_BITS + 1), None if x.dtype == wide.dtype else x.dtype)
