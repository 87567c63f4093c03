"""The handlers of the `standard` target."""

from core_plugin_standard.handlers.elementwise import ActivationHandler, AddHandler, CatHandler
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
    LinearHandler,
    MaxPool1dHandler,
    MaxPool2dHandler,
)
