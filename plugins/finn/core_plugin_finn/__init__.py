"""The `finn` target: FINN-ONNX with whole-number thresholds, verified in qonnx."""

from collections.abc import Sequence
from typing import Any

from core.backend import BaseHandler, BaseManager, hookimpl
from core_plugin_finn.manager import FINNManager

__all__ = ["FINNManager", "export_finn_onnx"]

export_finn_onnx = FINNManager.export_onnx


@hookimpl
def core_managers() -> list[type[BaseManager]]:
    return [FINNManager]


@hookimpl
def core_handlers(target: str) -> Sequence[type[BaseHandler]]:
    return FINNManager.handlers if target == FINNManager.name else []


@hookimpl
def core_placeholders(target: str) -> Sequence[Any]:
    return FINNManager.placeholders if target == FINNManager.name else []
