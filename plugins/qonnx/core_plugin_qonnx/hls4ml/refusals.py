"""Layers that hls4ml cannot read, each with its own remedy."""

from typing import Any

from torch import nn

from core import UnsupportedError
from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.nn import HadamardClassifier, QuantConvTranspose1d, QuantConvTranspose2d

_REFUSALS: dict[tuple[type, ...], tuple[str, str]] = {
    (QuantConvTranspose1d, QuantConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose2d): (
        "hls4ml reads no transposed convolution from ONNX.",
        "Use QuantUpsample and a convolution.",
    ),
    (HadamardClassifier,): (
        "hls4ml has no square root, for the norm of its input.",
        "Replace it with its `as_linear()`, which ranks the classes in the same order.",
    ),
}


class LayerRefusalHandler(ONNXBaseHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)

    def prepare_for_export(self, site: Site) -> None:
        self.symbolic_execution()

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(*next(why for kinds, why in _REFUSALS.items() if isinstance(self.site.layer, kinds)))
