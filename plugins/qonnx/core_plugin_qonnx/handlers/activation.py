"""Activations and their quantizers."""

import attrs
import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.nodes import BipolarQuant, FloatQuant, Mul, Quant, Trunc, plain_grid, rounding_nodes

ACTIVATIONS = (QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh)


class ActivationHandler(ONNXBaseHandler):
    handled_layer = ACTIVATIONS
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, ACTIVATIONS)
        self.layer = site.layer
        grid = site.output_grid if site.quantizes else None
        self.nodes = nn.Sequential(*([] if grid is None else _nodes(site, grid)))
        if grid is not None:
            finn_notes.warn(self, finn_notes.on_activation(site, grid))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        result: Tensor = self.nodes(self.layer.activate(x))
        return result


def _nodes(site: Site, grid: Grid) -> list[nn.Module]:
    if grid.kind == "binary":  # FINN refuses any other scale in the node itself
        return [BipolarQuant(torch.ones(())), *([Mul(grid.scale)] if (grid.scale != 1).any() else [])]
    if grid.kind == "float":
        if (
            grid.rounding != "half_even"
        ):  # it takes the exponent from a rounded logarithm, which only this mode forgives
            raise UnsupportedError(
                f"FloatQuant cannot round '{grid.rounding}' exactly.", "Use the rounding 'half_even'."
            )
        return [FloatQuant(grid)]
    if grid.shift is not None:
        count = finn_notes.pooled_count(site, grid) or 1
        node = Trunc(grid, count)
        rest = grid.scale / node.scale
        rest = rest.flatten()[0] if (rest == rest.flatten()[0]).all() else rest
        return [*([Mul(torch.tensor(count))] if count > 1 else []), node, *([Mul(rest)] if (rest != 1).any() else [])]
    if grid.zero_point is not None and grid.zero_point.any():
        # Quant adds its zero point before it rounds, which moves ties and costs precision. So round first.
        clamp = attrs.evolve(grid, rounding="half_even")
        return [*rounding_nodes(plain_grid(grid.scale, *grid.step_range, grid.rounding)), Quant(clamp)]
    needs_relu = grid.bits == 1 and not finn_notes.follows_relu(site)  # without one, FINN takes it for a sign
    return [nn.ReLU(), *rounding_nodes(grid)] if needs_relu else rounding_nodes(grid)
