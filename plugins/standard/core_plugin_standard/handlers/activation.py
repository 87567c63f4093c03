"""Activations and their quantizers."""

from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_standard.storage import Codes, Spelled, fits_uint8

_NATIVE = ("int", "half_even", None)  # the kind, rounding and shift that QuantizeLinear computes


class ActivationHandler(ONNXBaseHandler):
    handled_layer = (QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh)

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        self.layer = site.layer
        grid = site.output_grid if site.quantizes else None
        native = grid is not None and fits_uint8(grid) and (grid.kind, grid.rounding, grid.shift) == _NATIVE
        self.spelled = nn.Identity() if grid is None or native else Spelled(grid)
        self.quantizer = Codes(grid, narrows=native) if grid is not None and fits_uint8(grid) else nn.Identity()

    def symbolic_execution(self, x: Tensor) -> Tensor:
        result: Tensor = self.quantizer(self.spelled(self.layer.activate(x)))
        return result
