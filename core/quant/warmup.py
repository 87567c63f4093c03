"""The warm-up of scales under `torch.compile`.

It changes state, and decides by that state when to stop, so it runs in an operator that the compiler does not look
into. When it is over, the quantizers tell the compiled code so, which then compiles once more, without the operator.
They wait for one another, since each that told it alone would cost a compilation of its own.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

# Calls of one quantizer during which no other has moved. The others then belong to a model that is no longer trained.
_PATIENCE = 64

_quantizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_warming: weakref.WeakSet[Any] = weakref.WeakSet()
_waiting: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def register(quantizer: Any) -> Tensor:
    """Its handle. That is a tensor, because code that is compiled for a number would serve only one quantizer."""
    number = next(_numbers)
    _quantizers[number] = quantizer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def fit_outside_the_graph(x: Tensor, handle: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    scale, zero_point = torch.ops.core_quant.current_fit(x.detach(), handle, channels)
    return scale, zero_point


def _current_fit(x: Tensor, handle: Tensor, channels: int) -> Tensor:
    quantizer = _quantizers[int(handle)]
    was_warm = quantizer.training and quantizer.has_warmed_up
    fit = torch.stack(quantizer.current_fit(x)).float()
    if was_warm:
        _warming.discard(quantizer)
        _waiting[quantizer] = _waiting.get(quantizer, 0) + 1
        if not _warming or _waiting[quantizer] > _PATIENCE:
            _release()
    elif quantizer.training and quantizer.growth is not None:
        _waiting.update(dict.fromkeys(_waiting, 0))
        _warming.add(quantizer)
        if quantizer.has_warmed_up:
            _warming.remove(quantizer)
            _waiting[quantizer] = 0
    return fit


def _release() -> None:
    for quantizer in list(_waiting):
        quantizer._is_warm = quantizer.has_warmed_up
    _waiting.clear()
    _warming.clear()


_library = torch.library.Library("core_quant", "FRAGMENT")
_library.define("current_fit(Tensor x, Tensor handle, int channels) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_library.impl("current_fit", _current_fit, "CompositeExplicitAutograd")
_library.impl("current_fit", lambda x, handle, channels: x.new_empty(2, channels, dtype=torch.float32), "Meta")
