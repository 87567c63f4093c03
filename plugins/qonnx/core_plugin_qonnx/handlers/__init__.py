"""The handlers of the `qonnx` target."""

from core.backend.onnx import PlainHandler, UpsampleHandler
from core_plugin_qonnx.handlers import activation, matrix, pooling

HANDLERS = (
    *(activation.ActivationHandler, pooling.AvgPoolHandler, pooling.QONNXMaxPoolHandler, PlainHandler, UpsampleHandler),
    *(matrix.ConvHandler, matrix.LinearHandler, matrix.HadamardHandler, matrix.ScaleBiasHandler),
)
