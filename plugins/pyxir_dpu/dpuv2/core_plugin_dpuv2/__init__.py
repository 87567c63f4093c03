"""The target `dpuv2`: Xilinx's DPUCZDX8G, through PyXIR."""

# ruff: noqa: F403, F405
from core.backend import hooks_for
from core_plugin_dpuv2.handlers import *
from core_plugin_dpuv2.manager import DPUv2Manager
from core_plugin_pyxir import DPUAdaptiveAvgPool2d, DPUAvgPool2d, DPULeakyReLU, simulate

__all__ = [
    "DPUAdaptiveAvgPool2d",
    "DPUAvgPool2d",
    "DPULeakyReLU",
    "DPUv2Manager",
    "DPUv2QuantAvgPool2dHandler",
    "DPUv2QuantConv2dHandler",
    "DPUv2QuantEltwiseAddHandler",
    "DPUv2QuantLinearHandler",
    "DPUv2QuantMaxPool2dHandler",
    "DPUv2QuantReLUHandler",
    "export_dpuv2_onnx",
    "simulate",
]

export_dpuv2_onnx = DPUv2Manager.export_onnx
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(DPUv2Manager)
