"""Layers that hls4ml cannot read, each with its own remedy."""

from typing import Any

from torch import nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import ONNXBaseHandler
from core.nn import HadamardClassifier, QuantConvTranspose1d, QuantConvTranspose2d
from core_plugin_qonnx.hls4ml.sites import KEEP_LENGTH

NO_CLIP = "hls4ml has no Clip.", "Use `QuantHardTanh(spec, min_val=..., max_val=...)`."
APPROXIMATED = (
    "hls4ml approximates this function with a table or short constants, so it would compute other values.",
    "Use QuantReLU, QuantHardTanh or `nn.LeakyReLU(0.125)`. Apply a final softmax or sigmoid outside the model.",
)
_NO_TRANSPOSED = "hls4ml reads no transposed convolution from ONNX."
_UPSAMPLE = "On a square image, use `QuantUpsample(scale_factor=...)` and then a QuantConv2d."
_REFUSALS: dict[tuple[Any, ...], tuple[str, str]] = {
    (nn.Hardtanh, *torch_functions("hardtanh relu6 clamp clip")): NO_CLIP,
    (nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax, nn.Softplus): APPROXIMATED,
    (nn.PReLU, nn.ELU, nn.SELU, *torch_functions("prelu elu selu")): APPROXIMATED,
    torch_functions("sigmoid tanh softmax log_softmax softplus"): APPROXIMATED,
    (nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, *torch_functions("gelu silu mish hardswish")): (
        "hls4ml reads no such activation from this file.",
        APPROXIMATED[1],
    ),
    (QuantConvTranspose1d, nn.ConvTranspose1d): (_NO_TRANSPOSED, KEEP_LENGTH),
    (QuantConvTranspose2d, nn.ConvTranspose2d): (_NO_TRANSPOSED, _UPSAMPLE),
    (nn.PixelShuffle, *torch_functions("pixel_shuffle")): ("hls4ml has no pixel shuffle.", _UPSAMPLE),
    (nn.ConstantPad1d, nn.ConstantPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, *torch_functions("pad")): (
        "this target pads only as part of a convolution.",
        "Leave it out, and give the next convolution a `padding`.",
    ),
    (nn.LayerNorm, nn.GroupNorm, *torch_functions("layer_norm group_norm")): (
        "it takes its statistics from each sample, for which hls4ml has no exact square root.",
        "Use `nn.BatchNorm1d` or `nn.BatchNorm2d`.",
    ),
    (HadamardClassifier,): (
        "hls4ml has no square root, for the norm of its input.",
        "Replace it with its `as_linear()`, which ranks the classes in the same order.",
    ),
}


class RefusalHandler(ONNXBaseHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)
    gives_way_for = handled_layer

    def prepare_for_export(self, site: Site) -> None:
        if any(constant is None for constant in site.constants):
            raise UnsupportedError(*next(why for kinds, why in _REFUSALS.items() if site.is_a(*kinds)))

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        """Only work on constants gets here."""
        return self.site.call()
