"""The handlers of the `standard` target."""

from core.backend.onnx import UpsampleHandler
from core_plugin_standard.handlers.elementwise import (
    ActivationHandler,
    AddHandler,
    CatHandler,
    DropoutHandler,
)
from core_plugin_standard.handlers.floating import ConvTransposeHandler, HadamardHandler, ScaleBiasHandler
from core_plugin_standard.handlers.matrix import Conv1dHandler, Conv2dHandler, LinearHandler
from core_plugin_standard.handlers.pooling import (
    AdaptiveAvgPool2dHandler,
    AvgPool2dHandler,
    MaxPool1dHandler,
    MaxPool2dHandler,
)

HANDLERS = (
    ActivationHandler,
    AdaptiveAvgPool2dHandler,
    AddHandler,
    AvgPool2dHandler,
    CatHandler,
    Conv1dHandler,
    Conv2dHandler,
    ConvTransposeHandler,
    DropoutHandler,
    HadamardHandler,
    LinearHandler,
    MaxPool1dHandler,
    MaxPool2dHandler,
    ScaleBiasHandler,
    UpsampleHandler,
)
