"""Quantized layers. Each is a subclass of its torch layer, takes its arguments and keeps its parameter names."""

from core.nn.accumulator import ClampQuantAccumulator, TruncQuantAccumulator
from core.nn.activation import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core.nn.conv import QuantConv1d, QuantConv2d
from core.nn.layer import QuantLayer
from core.nn.linear import QuantLinear
from core.nn.merge import QuantCat, QuantEltwiseAdd
from core.nn.pool import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d

__all__ = [
    "ClampQuantAccumulator",
    "QuantActivation",
    "QuantAdaptiveAvgPool2d",
    "QuantAvgPool2d",
    "QuantCat",
    "QuantConv1d",
    "QuantConv2d",
    "QuantEltwiseAdd",
    "QuantHardTanh",
    "QuantIdentity",
    "QuantLayer",
    "QuantLinear",
    "QuantMaxPool1d",
    "QuantMaxPool2d",
    "QuantReLU",
    "QuantSigmoid",
    "QuantTanh",
    "TruncQuantAccumulator",
]
