"""What the targets `dpuv1` and `dpuv2` share. It offers no target itself."""

from core_plugin_pyxir import placeholders
from core_plugin_pyxir.layers import DPUAdaptiveAvgPool2d, DPUAvgPool2d, DPULeakyReLU
from core_plugin_pyxir.simulator import simulate

__all__ = ["DPUAdaptiveAvgPool2d", "DPUAvgPool2d", "DPULeakyReLU", "placeholders", "simulate"]
