"""The handlers. Padding is in the `pads` of its layer. Each class has the function of its node in `placeholder`."""

from core_plugin_pyxir.handlers import (
    SHARED_HANDLERS,
    AvgPool2dHandler,
    Conv2dHandler,
    EltwiseAddHandler,
    LinearHandler,
    MaxPool2dHandler,
    ReLUHandler,
)


class DPUv1QuantAvgPool2dHandler(AvgPool2dHandler):
    """Writes AveragePool or GlobalAveragePool."""


class DPUv1QuantConv2dHandler(Conv2dHandler):
    """Writes Conv, with the activation after it."""


class DPUv1QuantEltwiseAddHandler(EltwiseAddHandler):
    """Writes Add, with the activation after it."""


class DPUv1QuantLinearHandler(LinearHandler):
    """Writes Gemm, which runs on the CPU."""


class DPUv1QuantMaxPool2dHandler(MaxPool2dHandler):
    """Writes MaxPool."""


class DPUv1QuantReLUHandler(ReLUHandler):
    """Writes a Relu that is no part of the layer before it."""


HANDLERS = (
    DPUv1QuantAvgPool2dHandler,
    DPUv1QuantConv2dHandler,
    DPUv1QuantEltwiseAddHandler,
    DPUv1QuantLinearHandler,
    DPUv1QuantMaxPool2dHandler,
    DPUv1QuantReLUHandler,
    *SHARED_HANDLERS,
)
