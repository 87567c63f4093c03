"""The handlers of the `standard` target."""

from core.backend.onnx import MaxPoolHandler, PlainHandler, UpsampleHandler
from core_plugin_standard.handlers import activation, floating, matrix, pooling

HANDLERS = (
    *(activation.ActivationHandler, MaxPoolHandler, PlainHandler, UpsampleHandler),
    *(matrix.ConvHandler, matrix.LinearHandler, pooling.AdaptiveAvgPool2dHandler, pooling.AvgPool2dHandler),
    *(floating.ConvTransposeHandler, floating.HadamardHandler, floating.ScaleBiasHandler),
)
