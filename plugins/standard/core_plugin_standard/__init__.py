"""The `standard` target: standard ONNX, verified in ONNX Runtime."""

from core.backend import hooks_for
from core_plugin_standard.manager import StdONNXManager

__all__ = ["StdONNXManager", "export_standard_onnx"]

export_standard_onnx = StdONNXManager.export_onnx
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(StdONNXManager)
