"""Quantized layers. Each subclasses its torch layer, if there is one, and takes its arguments and parameter names."""

from core.nn.accumulator import ClampQuantAccumulator, TruncQuantAccumulator
from core.nn.activation import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core.nn.conv import QuantConv1d, QuantConv2d
from core.nn.conv_transpose import QuantConvTranspose1d, QuantConvTranspose2d
from core.nn.dropout import QuantDropout
from core.nn.hadamard import HadamardClassifier
from core.nn.layer import QuantLayer
from core.nn.linear import QuantLinear
from core.nn.merge import QuantCat, QuantEltwiseAdd
from core.nn.pool import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d
from core.nn.scale_bias import QuantScaleBias
from core.nn.upsample import QuantUpsample
from core.nn.weighted import WeightedLayer

__all__ = [
    "ClampQuantAccumulator",
    "HadamardClassifier",
    "QuantActivation",
    "QuantAdaptiveAvgPool2d",
    "QuantAvgPool2d",
    "QuantCat",
    "QuantConv1d",
    "QuantConv2d",
    "QuantConvTranspose1d",
    "QuantConvTranspose2d",
    "QuantDropout",
    "QuantEltwiseAdd",
    "QuantHardTanh",
    "QuantIdentity",
    "QuantLayer",
    "QuantLinear",
    "QuantMaxPool1d",
    "QuantMaxPool2d",
    "QuantReLU",
    "QuantScaleBias",
    "QuantSigmoid",
    "QuantTanh",
    "QuantUpsample",
    "TruncQuantAccumulator",
    "WeightedLayer",
]
