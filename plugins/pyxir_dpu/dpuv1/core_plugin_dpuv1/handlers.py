"""The handlers. Padding is in the `pads` of its layer. Each class has the function of its node in `placeholder`."""

from core_plugin_pyxir import handlers as shared


class DPUv1QuantAvgPool2dHandler(shared.AvgPool2dHandler):
    """Writes AveragePool or GlobalAveragePool."""


class DPUv1QuantConv2dHandler(shared.Conv2dHandler):
    """Writes Conv, with the activation after it."""


class DPUv1QuantEltwiseAddHandler(shared.EltwiseAddHandler):
    """Writes Add, with the activation after it."""


class DPUv1QuantLinearHandler(shared.LinearHandler):
    """Writes Gemm, which runs on the CPU."""


class DPUv1QuantMaxPool2dHandler(shared.MaxPool2dHandler):
    """Writes MaxPool."""


class DPUv1QuantReLUHandler(shared.ReLUHandler):
    """Writes a Relu that is no part of the layer before it."""


HANDLERS = (
    *(DPUv1QuantAvgPool2dHandler, DPUv1QuantConv2dHandler, DPUv1QuantEltwiseAddHandler, DPUv1QuantLinearHandler),
    *(DPUv1QuantMaxPool2dHandler, DPUv1QuantReLUHandler, *shared.SHARED_HANDLERS),
)
