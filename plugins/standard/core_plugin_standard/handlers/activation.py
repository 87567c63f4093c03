"""Activations and their quantizers."""

from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_standard.dynamic import DynamicRounding, unrounded
from core_plugin_standard.storage import GRID_KINDS, Codes, Float8, Spelled, fits_uint8

_NATIVE = ("int", "half_even", None)  # the kind, rounding and shift that QuantizeLinear computes


class ActivationHandler(ONNXBaseHandler):
    """With a dynamic scale it hands on unrounded values, which either a kernel or `decode` rounds."""

    handled_layer = (QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh)
    grid_kinds = GRID_KINDS
    spelled: nn.Module
    quantizer: nn.Module

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        self.layer, self.spelled, self.quantizer = site.layer, nn.Identity(), nn.Identity()
        if not site.quantizes or (grid := site.output_grid) is None:
            return
        if grid.kind == "float":
            self.quantizer = Float8(grid)
        elif grid.dynamic is not None:
            self.rounding = DynamicRounding(grid, site.input_shapes[0])
        else:
            native = fits_uint8(grid) and (grid.kind, grid.rounding, grid.shift) == _NATIVE
            self.spelled = nn.Identity() if native else Spelled(grid)
            self.quantizer = Codes(grid, narrows=native) if fits_uint8(grid) else nn.Identity()

    def symbolic_execution(self, x: Tensor) -> Tensor:
        result: Tensor = self.quantizer(self.spelled(self.layer.activate(x)))
        return unrounded(result) if "rounding" in self._modules else result

    def decode(self, result: Tensor) -> Tensor:
        return self.rounding(result) if "rounding" in self._modules else result
