"""What ONNX targets share. `import core` does not load this package, nor onnx."""

from core.backend.onnx import ops
from core.backend.onnx.debug import DebugMarker, ONNXDebugHook, enable_debug
from core.backend.onnx.handlers import (
    Kernel1dApplHandler,
    Kernel2dApplHandler,
    Kernel3dApplHandler,
    NoOpHandler,
    ONNXBaseHandler,
)
from core.backend.onnx.layers import AvgPoolHandler, MaxPoolHandler, PlainHandler, UpsampleHandler
from core.backend.onnx.manager import ONNXBaseManager
from core.backend.onnx.transforms import move_domain_attributes_into_domain

__all__ = [
    "AvgPoolHandler",
    "DebugMarker",
    "Kernel1dApplHandler",
    "Kernel2dApplHandler",
    "Kernel3dApplHandler",
    "MaxPoolHandler",
    "NoOpHandler",
    "ONNXBaseHandler",
    "ONNXBaseManager",
    "ONNXDebugHook",
    "PlainHandler",
    "UpsampleHandler",
    "enable_debug",
    "move_domain_attributes_into_domain",
    "ops",
]
