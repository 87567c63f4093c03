"""Activations. Each quantizer becomes one or more Quant nodes that are plain fixed-point casts."""

import math

import attrs
import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_qonnx.hls4ml.refusals import APPROXIMATED, NO_CLIP
from core_plugin_qonnx.nodes import Add, Quant, plain_grid, rounding_nodes

_WIDE_BITS = 32  # of the cast that rounds before a wrap-around


class Wrap(nn.Module):
    """Drops the high bits of rounded values. A Quant always saturates, so it subtracts those bits."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        low, high = attrs.evolve(grid, overflow="saturate").step_range
        turns = Grid(scale=grid.scale * 2.0**grid.bits, bits=max(_WIDE_BITS + 1 - grid.bits, 2), rounding="floor")
        self.high_bits = nn.Sequential(*([Add(grid.scale * -low)] if low else []), Quant(turns))
        self.cast = Quant(plain_grid(grid.scale, low, high))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.cast(x - self.high_bits(x))
        return result


class ActivationHandler(ONNXBaseHandler):
    handled_layer = (
        *(QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh),
        *(nn.LeakyReLU, nn.ReLU, *torch_functions("leaky_relu relu")),
    )
    grid_kinds = ("int", "binary", "wrapping")

    def prepare_for_export(self, site: Site) -> None:
        function = site.operation
        self.nodes = nn.Sequential(*_function_nodes(function))
        grid = site.output_grid if site.quantizes else None
        if grid is None:
            if isinstance(function, nn.Hardtanh):
                raise UnsupportedError(*NO_CLIP)
            return
        if not grid.per_tensor:
            cause = "hls4ml has one fixed-point type for a tensor, not a scale for each channel."
            remedy = "Use `per_channel=False` for it, and for the weights that a Trunc or a clamp follows."
            raise UnsupportedError(cause, remedy)
        if grid.rounding not in ("half_even", "half_up", "floor"):
            cause = f"hls4ml cannot round '{grid.rounding}'."
            raise UnsupportedError(cause, "Use the rounding 'half_even', 'half_up' or 'floor'.")
        if grid.overflow == "wrap" and not grid.power_of_two:
            raise UnsupportedError("it wraps around on a scale that no `ap_fixed` has.", "Use `power_of_two=True`.")
        if not grid.power_of_two:
            message = "its scale is no power of two, so hls4ml spends multipliers on it, and may differ by float noise."
            self.warn(message, "Use `power_of_two=True`.")
        zero_point = None if grid.zero_point is None else grid.zero_point.reshape(())
        grid = attrs.evolve(grid, scale=grid.scale.detach().reshape(()), zero_point=zero_point)
        wrap = [Wrap(grid)] if grid.overflow == "wrap" else []
        grid = Grid(scale=grid.scale, bits=_WIDE_BITS, rounding=grid.rounding) if wrap else grid
        low, high = grid.step_range
        if isinstance(function, nn.Hardtanh):  # rounding keeps order, so the clip can follow it
            low, high = grid.steps(torch.tensor([function.min_val, function.max_val]).float()).tolist()
        self.nodes.extend(_sign(grid.scale, low, high) if grid.kind == "binary" else _integers(grid, low, high))
        self.nodes.extend(wrap)

    def symbolic_execution(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        result: Tensor = self.nodes(x)
        return result


def _function_nodes(function: object) -> list[nn.Module]:
    """What comes before the casts. A clip is left to them."""
    if isinstance(function, nn.Identity | nn.Hardtanh):
        return []
    if not isinstance(function, nn.ReLU | nn.LeakyReLU):
        raise UnsupportedError(*APPROXIMATED)
    slope = float(function.negative_slope) if isinstance(function, nn.LeakyReLU) else 0.0
    if slope == 0:
        return [nn.ReLU()]
    if math.frexp(slope)[0] != 0.5:
        nearest = 2.0 ** round(math.log2(slope)) if 0 < slope < math.inf else 0.125
        cause = f"its slope {slope:g} is no positive power of two, so hls4ml may compute other values."
        raise UnsupportedError(cause, f"Use `negative_slope={nearest}`.")
    return [nn.LeakyReLU(slope)]


def _integers(grid: Grid, low: float, high: float) -> list[nn.Module]:
    """Rounds as `grid` does, and clamps to these numbers of steps. An unsigned cast, shifted, clamps at any bound."""
    scale = grid.scale
    whole = plain_grid(scale, min(low, 0), high)
    rounding = attrs.evolve(whole, rounding=grid.rounding)
    # Half a step of the input keeps float noise from deciding which bits are dropped.
    nodes: list[nn.Module] = [Add(scale / 2.0 ** (grid.shift + 1))] if grid.shift and not grid.power_of_two else []
    nodes += rounding_nodes(rounding if grid.shift != 0 else whole)
    unsigned, offset = Grid(scale=scale, bits=whole.bits, signed=False), 0.0
    for is_needed, wanted in ((low > whole.min_code, -low), (high < whole.max_code, unsigned.max_code - high)):
        if is_needed:
            nodes += [*[Add(scale * (wanted - offset))] * (wanted != offset), Quant(unsigned)]
            offset = wanted
    return [*nodes, Add(scale * -offset), Quant(whole)] if offset else nodes


def _sign(scale: Tensor, low: float, high: float) -> list[nn.Module]:
    """Not BipolarQuant: hls4ml folds a batch norm into that wrongly, and its one-bit type has no zero for padding."""
    ternary = Grid(scale=scale, bits=2, narrow=True)
    if low == high:
        raise UnsupportedError("it gives one sign for all inputs.", "Let `min_val` be below zero, and `max_val` not.")
    return [Quant(attrs.evolve(ternary, scale=2 * scale, rounding="floor")), Add(scale), Quant(ternary)]
