"""The `standard` target: standard ONNX, verified in ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

from core.backend import BaseHandler, BaseManager, hookimpl
from core_plugin_standard.manager import StdONNXManager

__all__ = ["StdONNXManager", "export_standard_onnx"]

export_standard_onnx = StdONNXManager.export_onnx


@hookimpl
def core_managers() -> list[type[BaseManager]]:
    return [StdONNXManager]


# The manager lists these too, so that a subclass under another name inherits them. The core counts them once.
@hookimpl
def core_handlers(target: str) -> Sequence[type[BaseHandler]]:
    return StdONNXManager.handlers if target == StdONNXManager.name else []


@hookimpl
def core_placeholders(target: str) -> Sequence[Any]:
    return StdONNXManager.placeholders if target == StdONNXManager.name else []
