"""The handlers of the `qonnx` target."""

from core.backend.onnx import PlainHandler, UpsampleHandler
from core_plugin_qonnx.handlers import matrix, pooling
from core_plugin_qonnx.handlers.activation import ActivationHandler

HANDLERS = (
    *(ActivationHandler, pooling.QONNXAvgPoolHandler, pooling.QONNXMaxPoolHandler, PlainHandler, UpsampleHandler),
    *(
        matrix.ConvHandler,
        matrix.LinearHandler,
        matrix.HadamardHandler,
        matrix.ScaleBiasHandler,
        matrix.EmbeddingHandler,
    ),
)
