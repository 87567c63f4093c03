"""Quantizers, statistics and signs for float32 on the CPU. numba compiles them on first use, and caches them."""

# ruff: noqa: F401
from core.kernels.native.groups import quantize_groups
from core.kernels.native.layout import takes
from core.kernels.native.quantization import fake_binarize, fake_quantize, quantize_by_abs_max, quantize_learned
from core.kernels.native.signs import binary_sign, times_binary_sign
from core.kernels.native.statistics import abs_mean, bisect_scales, extremes
