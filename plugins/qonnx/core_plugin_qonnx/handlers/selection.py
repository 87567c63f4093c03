"""Dropout."""

from core.backend.onnx import NoOpHandler
from core.nn import QuantDropout


class DropoutHandler(NoOpHandler):
    handled_layer = QuantDropout
