"""Dropout and upsampling."""

from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import NoOpHandler, ONNXBaseHandler
from core.nn import QuantDropout, QuantUpsample


class DropoutHandler(NoOpHandler):
    handled_layer = QuantDropout


class UpsampleHandler(ONNXBaseHandler):
    handled_layer = QuantUpsample

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, QuantUpsample)
        self.layer = site.layer

    def symbolic_execution(self, x: Tensor) -> Tensor:
        return nn.Upsample.forward(self.layer, x)
