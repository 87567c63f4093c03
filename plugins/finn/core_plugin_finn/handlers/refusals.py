"""Layers that FINN cannot build, each with its own remedy."""

import operator
from typing import Any

from torch import nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.nn import HadamardClassifier
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.operand import Operand
from core_plugin_finn.streams import Stream

_AT_AN_END = "At either end of the model, do it outside the model."
_REFUSALS: dict[tuple[Any, ...], tuple[str, str]] = {
    (HadamardClassifier,): (
        "FINN has no square root, for the norm of its input.",
        "Replace it with its `as_linear()`, which ranks the classes in the same order.",
    ),
    (nn.PixelUnshuffle, *torch_functions("pixel_unshuffle")): (
        "FINN has no layer that moves pixels into channels.",
        "Leave it out, and multiply the next convolution's kernel size, stride and padding by its factor.",
    ),
    (nn.ChannelShuffle, *torch_functions("permute transpose swapaxes movedim t flip roll channel_shuffle")): (
        "FINN streams pixel after pixel, with the channels of each together, and this changes that order.",
        f"Keep the channels in dimension 1, with a 1x1 convolution in the place of a linear layer. {_AT_AN_END}",
    ),
    (operator.getitem, *torch_functions("__getitem__ chunk split unbind narrow select index_select")): (
        "FINN hands each layer a whole tensor, and this takes a part of one.",
        f"Give each part a layer of its own, which computes only those channels. {_AT_AN_END}",
    ),
    (nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.RMSNorm, nn.LocalResponseNorm): (
        "it takes statistics from each input, so it cannot become thresholds.",
        "Use a batch norm, and train again.",
    ),
    (nn.Conv3d, nn.ConvTranspose3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d, nn.BatchNorm3d): (
        "FINN's windows slide in two dimensions at most.",
        "Fold the depth into the channels, and use 2-D layers.",
    ),
    (nn.Embedding, nn.RNN, nn.LSTM, nn.GRU, nn.MultiheadAttention, *torch_functions("matmul __matmul__ bmm mm")): (
        "this target builds only products with quantized weights, in layers that each run once.",
        f"Use QuantLinear or QuantConv1d in its place. {_AT_AN_END}",
    ),
    torch_functions("sum amax"): (
        "FINN reduces an image only in a pool.",
        "Use `AdaptiveMaxPool2d(1)`, or `mean((2, 3))` times the number of pixels.",
    ),
}


class RefusalHandler(StreamHandler):
    handled_layer = tuple(kind for kinds in _REFUSALS for kind in kinds)
    gives_way_for = handled_layer
    takes_tuples = True

    def lower(self, site: Site, *operands: Operand) -> Stream:
        raise UnsupportedError(*next(why for kinds, why in _REFUSALS.items() if site.is_a(*kinds)))
