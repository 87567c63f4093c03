"""The manager of the `hls4ml` target."""

from core.backend import Site
from core_plugin_qonnx.hls4ml.activation import ActivationHandler, RefusingHandler
from core_plugin_qonnx.hls4ml.arithmetic import ArithmeticHandler
from core_plugin_qonnx.hls4ml.fences import Fences
from core_plugin_qonnx.hls4ml.forks import ShieldForks
from core_plugin_qonnx.hls4ml.matrix import AvgPoolHandler, ConvHandler, LinearHandler
from core_plugin_qonnx.hls4ml.plain import (
    BatchNormHandler,
    CatHandler,
    CopyHandler,
    MaxPoolHandler,
    ReshapeHandler,
    ScaleBiasHandler,
    UpsampleHandler,
)
from core_plugin_qonnx.hls4ml.refusals import LayerRefusalHandler
from core_plugin_qonnx.manager import QONNXManager
from core_plugin_qonnx.recipe import HLS4ML_RECIPE


class HLS4MLManager(QONNXManager):
    """The part of QONNX that hls4ml converts, and computes as qonnx does."""

    name = "hls4ml"
    handlers = (
        *(ActivationHandler, ArithmeticHandler, AvgPoolHandler, BatchNormHandler, CatHandler, ConvHandler),
        *(CopyHandler, LayerRefusalHandler, LinearHandler, MaxPoolHandler, RefusingHandler, ReshapeHandler),
        *(ScaleBiasHandler, UpsampleHandler),
    )
    onnx_passes = (Fences(), ShieldForks())
    recipe = HLS4ML_RECIPE

    def keeps(self, site: Site) -> bool:
        """Only work on constants, which is done before the file is written."""
        return all(constant is not None for constant in site.constants)
