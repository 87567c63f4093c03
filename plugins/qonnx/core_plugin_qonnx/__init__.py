"""The targets `qonnx`, the general interchange form, and `hls4ml`, the part of it that hls4ml computes right."""

from collections.abc import Sequence
from typing import Any

from core.backend import BaseHandler, BaseManager, hookimpl
from core_plugin_qonnx.hls4ml.manager import HLS4MLManager
from core_plugin_qonnx.manager import QONNXManager

__all__ = ["HLS4MLManager", "QONNXManager", "export_hls4ml_onnx", "export_qonnx"]

export_qonnx = QONNXManager.export_onnx
export_hls4ml_onnx = HLS4MLManager.export_onnx

_MANAGERS = {manager.name: manager for manager in (QONNXManager, HLS4MLManager)}


@hookimpl
def core_managers() -> list[type[BaseManager]]:
    return list(_MANAGERS.values())


@hookimpl
def core_handlers(target: str) -> Sequence[type[BaseHandler]]:
    return _MANAGERS[target].handlers if target in _MANAGERS else []


@hookimpl
def core_placeholders(target: str) -> Sequence[Any]:
    return _MANAGERS[target].placeholders if target in _MANAGERS else []
