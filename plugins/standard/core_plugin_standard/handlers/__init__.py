"""The handlers of the `standard` target."""

from core.backend.onnx import AvgPoolHandler, MaxPoolHandler, PlainHandler, UpsampleHandler
from core_plugin_standard.handlers import floating, matrix
from core_plugin_standard.handlers.activation import ActivationHandler
from core_plugin_standard.handlers.recurrence import RecurrenceHandler

HANDLERS = (
    *(ActivationHandler, AvgPoolHandler, MaxPoolHandler, PlainHandler, UpsampleHandler, matrix.ConvHandler),
    *(matrix.LinearHandler, floating.ConvTransposeHandler, floating.HadamardHandler, floating.ScaleBiasHandler),
    *(floating.EmbeddingHandler, RecurrenceHandler),
)
