"""Layers that hls4ml cannot read, each with its own remedy."""

from typing import Any

from torch import nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import ONNXBaseHandler
from core.nn import HadamardClassifier, QuantConvTranspose1d, QuantConvTranspose2d

NO_CLIP = "hls4ml has no Clip.", "Use `QuantHardTanh(spec, min_val=..., max_val=...)`."
APPROXIMATED = (
    "hls4ml approximates this function with a table or short constants, so it would compute other values.",
    "Use QuantReLU, QuantHardTanh or QuantIdentity. Apply a final softmax or sigmoid outside the model.",
)
_REFUSALS: dict[tuple[Any, ...], tuple[str, str]] = {
    (nn.Hardtanh, *torch_functions("hardtanh relu6 clamp clip")): NO_CLIP,
    (nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax, nn.Softplus): APPROXIMATED,
    (nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU): APPROXIMATED,
    torch_functions("sigmoid tanh softmax log_softmax leaky_relu elu selu softplus"): APPROXIMATED,
    (QuantConvTranspose1d, QuantConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose2d): (
        "hls4ml reads no transposed convolution from ONNX.",
        "Use QuantUpsample and a convolution.",
    ),
    (HadamardClassifier,): (
        "hls4ml has no square root, for the norm of its input.",
        "Replace it with its `as_linear()`, which ranks the classes in the same order.",
    ),
}


class RefusalHandler(ONNXBaseHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)

    def prepare_for_export(self, site: Site) -> None:
        self.symbolic_execution()

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(*next(why for kinds, why in _REFUSALS.items() if self.site.is_a(*kinds)))
