"""The target `dpuv2`: Xilinx's DPUCZDX8G, through PyXIR."""

from collections.abc import Sequence
from typing import Any

from core.backend import BaseHandler, BaseManager, hookimpl
from core_plugin_dpuv2.handlers import (
    DPUv2QuantAvgPool2dHandler,
    DPUv2QuantConv2dHandler,
    DPUv2QuantEltwiseAddHandler,
    DPUv2QuantLinearHandler,
    DPUv2QuantMaxPool2dHandler,
    DPUv2QuantReLUHandler,
)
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


@hookimpl
def core_managers() -> list[type[BaseManager]]:
    return [DPUv2Manager]


@hookimpl
def core_handlers(target: str) -> Sequence[type[BaseHandler]]:
    return DPUv2Manager.handlers if target == DPUv2Manager.name else []


@hookimpl
def core_placeholders(target: str) -> Sequence[Any]:
    return DPUv2Manager.placeholders if target == DPUv2Manager.name else []


@hookimpl
def core_transforms(target: str) -> Sequence[Any]:
    return DPUv2Manager.model_transforms if target == DPUv2Manager.name else []
