"""Fake quantization, forward and backward, in torch's operators or in native code. Private to the core."""

from core.kernels.dispatch import abs_mean, extremes, fake_binarize, fake_quantize, native_for, quantize_groups
from core.kernels.portable import wide_dtype
from core.kernels.rounding import ROUNDING, STOCHASTIC
from core.kernels.scales import final_scale

__all__ = [
    "ROUNDING",
    "STOCHASTIC",
    "abs_mean",
    "extremes",
    "fake_binarize",
    "fake_quantize",
    "final_scale",
    "native_for",
    "quantize_groups",
    "wide_dtype",
]
