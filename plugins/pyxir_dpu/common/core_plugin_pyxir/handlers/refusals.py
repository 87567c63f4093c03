"""Common layers that the DPU cannot run, each with its own remedy."""

from typing import Any

from torch import nn

from core import nn as qnn
from core.backend import Site, torch_functions
from core_plugin_pyxir.handlers.base import DPUHandler

_ARITHMETIC = "sub subtract __sub__ __rsub__ mul multiply __mul__ __rmul__ div divide __truediv__ __rtruediv__"
_SEQUENCES = (qnn.QuantConv1d, qnn.QuantMaxPool1d, nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d)
_AS_IMAGE = "Use the 2-D layer, on an input of height 1."
_REFUSALS: dict[tuple[Any, ...], tuple[str, str]] = {
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, *torch_functions("batch_norm")): (
        "a batch norm has no integer form of its own on the DPU.",
        "`core.quantize` folds one that alone reads a convolution, if that shares its weights with no other layer.",
    ),
    _SEQUENCES: ("PyXIR refuses 1-D layers.", _AS_IMAGE),
    (qnn.QuantConvTranspose1d, qnn.QuantConvTranspose2d, nn.ConvTranspose1d, nn.ConvTranspose2d): (
        "this target does not know the DPU's limits for a transposed convolution, so it cannot vouch for the result.",
        "End the model before it, and compute the rest on the CPU.",
    ),
    (qnn.QuantScaleBias,): (
        "the DPU has no layer that scales each channel.",
        "Keep the batch norm right after a convolution, for `core.quantize` to fold, or use a 1x1 convolution.",
    ),
    (qnn.HadamardClassifier,): (
        "the DPU has no square root, for the norm of its input.",
        "Use a QuantLinear with 8-bit weights, and copy this layer's `weight` into it.",
    ),
    (nn.Conv2d, nn.Linear): ("its weights are not quantized.", "Use `QuantConv2d` or `QuantLinear`."),
    (nn.ConstantPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, *torch_functions("pad")): (
        "the DPU pads only as part of a convolution or a pool, and only with zeros.",
        "Use the `padding` of the layer after it.",
    ),
    torch_functions(_ARITHMETIC): (
        "the DPU has no subtraction, product or division of tensors.",
        "Fold a constant into a convolution, or do this outside the model, as for the normalization of the input.",
    ),
}
_QDQ_REFUSALS = _REFUSALS | {_SEQUENCES: ("the DPU works only on images, and has no 1-D layers.", _AS_IMAGE)}


class RefusalHandler(DPUHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)

    def prepare_for_export(self, site: Site) -> None:
        if any(constant is None for constant in site.constants):
            refusals = _QDQ_REFUSALS if self._is_qdq else _REFUSALS
            self.error(*next(refusal for kinds, refusal in refusals.items() if site.is_a(*kinds)))

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        """Only work on constants gets here."""
        return self.site.call()
