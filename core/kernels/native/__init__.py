"""The kernels for float32 on the CPU, which numba compiles on first use and caches on disk."""

from core.kernels.native.layout import takes
from core.kernels.native.quantization import fake_binarize, fake_quantize, quantize_by_abs_max, quantize_learned
from core.kernels.native.signs import binary_sign, times_binary_sign
from core.kernels.native.statistics import abs_mean, extremes

__all__ = [
    "abs_mean",
    "binary_sign",
    "extremes",
    "fake_binarize",
    "fake_quantize",
    "quantize_by_abs_max",
    "quantize_learned",
    "takes",
    "times_binary_sign",
]
