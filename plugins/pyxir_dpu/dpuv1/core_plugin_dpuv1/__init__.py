"""The target `dpuv1`: Xilinx's DPUCADX8G, through PyXIR."""

from collections.abc import Sequence
from typing import Any

from core.backend import BaseHandler, BaseManager, hookimpl
from core_plugin_dpuv1.handlers import (
    DPUv1QuantAvgPool2dHandler,
    DPUv1QuantConv2dHandler,
    DPUv1QuantEltwiseAddHandler,
    DPUv1QuantLinearHandler,
    DPUv1QuantMaxPool2dHandler,
    DPUv1QuantReLUHandler,
)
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


@hookimpl
def core_managers() -> list[type[BaseManager]]:
    return [DPUv1Manager]


@hookimpl
def core_handlers(target: str) -> Sequence[type[BaseHandler]]:
    return DPUv1Manager.handlers if target == DPUv1Manager.name else []


@hookimpl
def core_placeholders(target: str) -> Sequence[Any]:
    return DPUv1Manager.placeholders if target == DPUv1Manager.name else []


@hookimpl
def core_transforms(target: str) -> Sequence[Any]:
    return DPUv1Manager.model_transforms if target == DPUv1Manager.name else []
