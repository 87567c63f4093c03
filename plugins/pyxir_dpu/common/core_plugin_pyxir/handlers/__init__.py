"""The handlers, for both generations. Each reads the generation's limits from its manager."""

from core_plugin_pyxir.handlers.base import DPUHandler
from core_plugin_pyxir.handlers.elementwise import ActivationHandler, QuantizerHandler, ReLUHandler
from core_plugin_pyxir.handlers.matrix import Conv2dHandler, LinearHandler
from core_plugin_pyxir.handlers.merge import ConcatHandler, EltwiseAddHandler
from core_plugin_pyxir.handlers.pooling import AvgPool2dHandler, MaxPool2dHandler
from core_plugin_pyxir.handlers.refusals import RefusalHandler
from core_plugin_pyxir.handlers.shape import ShapeHandler
from core_plugin_pyxir.handlers.upsampling import UpsampleHandler

__all__ = [
    "AvgPool2dHandler",
    "Conv2dHandler",
    "DPUHandler",
    "EltwiseAddHandler",
    "LinearHandler",
    "MaxPool2dHandler",
    "ReLUHandler",
]

# Those that no generation has a class of its own for.
SHARED_HANDLERS = (ActivationHandler, ConcatHandler, QuantizerHandler, RefusalHandler, ShapeHandler, UpsampleHandler)
