"""The handlers of the `qonnx` target."""

from core_plugin_qonnx.handlers.activation import ActivationHandler
from core_plugin_qonnx.handlers.matrix import ConvHandler, LinearHandler
from core_plugin_qonnx.handlers.merge import AddHandler, CatHandler
from core_plugin_qonnx.handlers.pooling import AvgPoolHandler, MaxPoolHandler

HANDLERS = (ActivationHandler, AddHandler, AvgPoolHandler, CatHandler, ConvHandler, LinearHandler, MaxPoolHandler)
