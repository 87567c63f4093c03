"""Quantized layers. Each subclasses its torch layer, if there is one, and takes its arguments and parameter names."""

from core.nn.accumulator import ClampQuantAccumulator, TruncQuantAccumulator
from core.nn.activation import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core.nn.attention import QuantMultiheadAttention
from core.nn.conv import QuantConv1d, QuantConv2d, QuantConv3d
from core.nn.conv_transpose import QuantConvTranspose1d, QuantConvTranspose2d, QuantConvTranspose3d
from core.nn.dropout import QuantDropout
from core.nn.embedding import QuantEmbedding
from core.nn.hadamard import HadamardClassifier
from core.nn.layer import QuantLayer
from core.nn.linear import QuantLinear
from core.nn.matmul import QuantMatMul
from core.nn.merge import QuantCat, QuantEltwiseAdd
from core.nn.pool import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d
from core.nn.recurrent import QuantGRU, QuantLSTM, QuantRNN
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
    "QuantConv3d",
    "QuantConvTranspose1d",
    "QuantConvTranspose2d",
    "QuantConvTranspose3d",
    "QuantDropout",
    "QuantEltwiseAdd",
    "QuantEmbedding",
    "QuantGRU",
    "QuantHardTanh",
    "QuantIdentity",
    "QuantLSTM",
    "QuantLayer",
    "QuantLinear",
    "QuantMatMul",
    "QuantMaxPool1d",
    "QuantMaxPool2d",
    "QuantMultiheadAttention",
    "QuantRNN",
    "QuantReLU",
    "QuantScaleBias",
    "QuantSigmoid",
    "QuantTanh",
    "QuantUpsample",
    "TruncQuantAccumulator",
    "WeightedLayer",
]
