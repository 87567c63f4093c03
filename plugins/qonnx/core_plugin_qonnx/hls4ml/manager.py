"""The manager of the `hls4ml` target."""

from core.backend import Site
from core_plugin_qonnx.hls4ml import activation, arithmetic, matrix, plain, pooling, refusals
from core_plugin_qonnx.hls4ml.fences import Fences
from core_plugin_qonnx.hls4ml.forks import ShieldForks
from core_plugin_qonnx.manager import QONNXManager
from core_plugin_qonnx.recipe import HLS4ML_RECIPE


class HLS4MLManager(QONNXManager):
    """The part of QONNX that hls4ml converts, and computes as qonnx does."""

    name = "hls4ml"
    handlers = (
        *(activation.ActivationHandler, arithmetic.ArithmeticHandler, refusals.RefusalHandler),
        *(matrix.ConvHandler, matrix.LinearHandler, pooling.AvgPoolHandler, pooling.MaxPoolHandler),
        *(plain.BatchNormHandler, plain.CatHandler, plain.CopyHandler, plain.ReshapeHandler),
        *(plain.ScaleBiasHandler, plain.UpsampleHandler),
    )
    onnx_passes = (Fences(), ShieldForks())
    recipe = HLS4ML_RECIPE

    def keeps(self, site: Site) -> bool:
        """Only work on constants, which is done before the file is written."""
        return all(constant is not None for constant in site.constants)
