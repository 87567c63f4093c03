"""The target `dpuv1`: Xilinx's DPUCADX8G, through PyXIR."""

# ruff: noqa: F403, F405
from core.backend import hooks_for
from core_plugin_dpuv1.handlers import *
from core_plugin_dpuv1.manager import DPUv1Manager
from core_plugin_pyxir import DPUAdaptiveAvgPool2d, DPUAvgPool2d, DPULeakyReLU, simulate

__all__ = [
    "DPUAdaptiveAvgPool2d",
    "DPUAvgPool2d",
    "DPULeakyReLU",
    "DPUv1Manager",
    "DPUv1QuantAvgPool2dHandler",
    "DPUv1QuantConv2dHandler",
    "DPUv1QuantEltwiseAddHandler",
    "DPUv1QuantLinearHandler",
    "DPUv1QuantMaxPool2dHandler",
    "DPUv1QuantReLUHandler",
    "export_dpuv1_onnx",
    "jit_trace_dpuv1",
    "simulate",
]

export_dpuv1_onnx = DPUv1Manager.export_onnx
jit_trace_dpuv1 = DPUv1Manager.jit_trace
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(DPUv1Manager)
