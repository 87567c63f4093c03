"""Standard ONNX: the `standard` target for ONNX Runtime, and `int8` for other runtimes."""

from core.backend import hooks_for
from core_plugin_standard.int8 import Int8Manager
from core_plugin_standard.manager import StdONNXManager

__all__ = ["Int8Manager", "StdONNXManager", "export_standard_onnx"]

export_standard_onnx = StdONNXManager.export_onnx
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(StdONNXManager, Int8Manager)
