"""Quantization after training. Each function works in place, and after an error or Ctrl-C the model is as it was."""

from core.ptq.calibration import calibrate
from core.ptq.methods import correct_bias, equalize, gptq, optimize

__all__ = ["calibrate", "correct_bias", "equalize", "gptq", "optimize"]
