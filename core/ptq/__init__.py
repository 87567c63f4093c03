"""Quantization after training."""

from core.ptq.calibration import calibrate

__all__ = ["calibrate"]
