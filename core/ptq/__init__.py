"""Quantization after training. Each function works in place, and after an error or Ctrl-C the model is as it was."""

from core.ptq.allocation import allocate_bits
from core.ptq.calibration import calibrate
from core.ptq.methods import correct_bias, equalize, gptq, optimize
from core.ptq.sensitivities import sensitivity

__all__ = ["allocate_bits", "calibrate", "correct_bias", "equalize", "gptq", "optimize", "sensitivity"]
