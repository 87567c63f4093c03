"""The handlers. Padding is a Pad node before its layer. Each class has the function of its node in `placeholder`."""

from core_plugin_pyxir import handlers as shared


class DPUv2QuantAvgPool2dHandler(shared.AvgPool2dHandler):
    """Writes AveragePool or GlobalAveragePool."""

    pads_in_node = True


class DPUv2QuantConv2dHandler(shared.Conv2dHandler):
    """Writes Conv, with the activation after it."""

    pads_in_node = True


class DPUv2QuantEltwiseAddHandler(shared.EltwiseAddHandler):
    """Writes Add, with the activation after it."""


class DPUv2QuantLinearHandler(shared.LinearHandler):
    """Writes Gemm, which runs on the CPU."""


class DPUv2QuantMaxPool2dHandler(shared.MaxPool2dHandler):
    """Writes MaxPool."""

    pads_in_node = True


class DPUv2QuantReLUHandler(shared.ReLUHandler):
    """Writes a Relu that is no part of the layer before it."""


HANDLERS = (
    *(DPUv2QuantAvgPool2dHandler, DPUv2QuantConv2dHandler, DPUv2QuantEltwiseAddHandler, DPUv2QuantLinearHandler),
    *(DPUv2QuantMaxPool2dHandler, DPUv2QuantReLUHandler, *shared.SHARED_HANDLERS),
)
