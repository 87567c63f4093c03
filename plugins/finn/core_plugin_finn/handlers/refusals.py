"""Layers that FINN cannot build, each with its own remedy."""

from typing import Any

from torch import nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.nn import HadamardClassifier, QuantConvTranspose1d, QuantConvTranspose2d, QuantUpsample
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.operand import Operand
from core_plugin_finn.streams import Stream

_ON_THE_HOST = "End the model before it, and compute the rest on the host."
_TRANSPOSED = (QuantConvTranspose1d, QuantConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_RESIZES = (QuantUpsample, nn.Upsample, *torch_functions("interpolate"))
_REFUSALS: dict[tuple[Any, ...], tuple[str, str]] = {
    _TRANSPOSED: ("FINN's standard flow leaves a transposed convolution in software.", _ON_THE_HOST),
    _RESIZES: ("FINN's standard flow leaves a Resize in software.", _ON_THE_HOST),
    (HadamardClassifier,): (
        "FINN has no square root, for the norm of its input.",
        "Replace it with its `as_linear()`, which ranks the classes in the same order.",
    ),
}


class RefusalHandler(StreamHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)

    def lower(self, site: Site, *operands: Operand) -> Stream:
        raise UnsupportedError(*next(why for kinds, why in _REFUSALS.items() if site.is_a(*kinds)))
