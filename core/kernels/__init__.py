"""Fake quantization, forward and backward. Private to the core."""

from core.kernels.portable import fake_binarize, fake_quantize, wide_dtype
from core.kernels.rounding import ROUNDING

__all__ = ["ROUNDING", "fake_binarize", "fake_quantize", "wide_dtype"]
