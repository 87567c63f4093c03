"""The handlers of the `qonnx` target."""

from core.backend.onnx import UpsampleHandler
from core_plugin_qonnx.handlers.activation import ActivationHandler
from core_plugin_qonnx.handlers.matrix import (
    ConvHandler,
    ConvTransposeHandler,
    HadamardHandler,
    LinearHandler,
    ScaleBiasHandler,
)
from core_plugin_qonnx.handlers.merge import AddHandler, CatHandler
from core_plugin_qonnx.handlers.pooling import AvgPoolHandler, MaxPoolHandler
from core_plugin_qonnx.handlers.selection import DropoutHandler

HANDLERS = (
    ActivationHandler,
    AddHandler,
    AvgPoolHandler,
    CatHandler,
    ConvHandler,
    ConvTransposeHandler,
    DropoutHandler,
    HadamardHandler,
    LinearHandler,
    MaxPoolHandler,
    ScaleBiasHandler,
    UpsampleHandler,
)
