"""The `int8` target: symmetric int8 Q/DQ with nothing made for one runtime, as TensorRT and OpenVINO take it."""

from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Recipe, Site, torch_functions
from core.backend.onnx import AvgPoolHandler, MaxPoolHandler, PlainHandler, UpsampleHandler
from core.nn import QuantCat
from core.quant import Int
from core_plugin_standard.handlers import floating, matrix
from core_plugin_standard.handlers.activation import ActivationHandler
from core_plugin_standard.placeholders import clip, dequantize_linear, gemm, maximum, quantize_linear
from core_plugin_standard.runtime import RuntimeManager
from core_plugin_standard.storage import Constant, Floats, Stored, stored_weight

INT8 = torch.iinfo(torch.int8)


class SignedCodes(nn.Module):
    """QuantizeLinear to int8, then DequantizeLinear. With `clips`, a float Clip to the grid's range comes first."""

    def __init__(self, site: Site, grid: Grid, clips: bool) -> None:
        super().__init__()
        self.clips, self.follows_cat = clips, _follows_cat(site)
        self.scale = nn.Buffer(grid.scale.detach().reshape(()).clone())
        self.zero_point = nn.Buffer(torch.zeros((), dtype=torch.int8))
        self.low, self.high = nn.Buffer(grid.min_code * self.scale), nn.Buffer(grid.max_code * self.scale)

    def forward(self, x: Tensor) -> Tensor:
        x = clip(x, self.low, self.high) if self.clips else maximum(x, self.low) if self.follows_cat else x
        return dequantize_linear(quantize_linear(x, self.scale, self.zero_point), self.scale, self.zero_point)


def _follows_cat(site: Site) -> bool:
    """OpenVINO 2026.5 rounds to whole numbers where a QuantizeLinear reads a Concat. A Max between them prevents it."""
    above = site.producers[0] if site.producers else None
    if above is None or above.quantizes:
        return False
    return above.is_a(QuantCat, *torch_functions("cat concat concatenate")) or (above.selects and _follows_cat(above))


def _obstacle(grid: Grid) -> str | None:
    """Why QuantizeLinear to int8, with a zero point of 0, cannot give this grid's codes."""
    obstacles = {
        "has a zero point": grid.zero_point is not None,
        f"is {grid.name}": not grid.is_uniform or grid.min_code < INT8.min or grid.max_code > INT8.max,
        "has a scale for each channel": not grid.per_tensor,
        "does not round to the nearest even code": grid.rounding != "half_even" or grid.shift is not None,
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


class Int8ActivationHandler(ActivationHandler):
    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        self.layer, self.spelled, grid = site.layer, nn.Identity(), site.output_grid if site.quantizes else None
        if grid is not None and (obstacle := _obstacle(grid)):
            remedy = "Use `Int(8, signed=True)`, or fewer bits, as `core.quantize` does for this target."
            raise UnsupportedError(f"its quantizer {obstacle}, which symmetric int8 cannot express.", remedy)
        is_narrow = grid is not None and (grid.min_code, grid.max_code) != (INT8.min, INT8.max)
        self.quantizer: Any = nn.Identity() if grid is None else SignedCodes(site, grid, is_narrow)


def _weight(site: Site, axis: int) -> Stored:
    layer: Any = site.layer
    if layer.weight_quant is None:
        return Floats(layer.weight)
    stored = stored_weight(layer.weight, site.weight.grid, allow_bytes=True, axis=axis)
    if not isinstance(stored, Constant) or stored.codes.dtype != torch.int8:
        cause = "its weights are not int8 with a zero point of 0 and a scale for each output."
        raise UnsupportedError(cause, "Use a symmetric `Int` of up to 8 bits, with one scale if it has groups.")
    return stored


class _Matrix(nn.Module):
    """The bias stays float, on its grid, since TensorRT dequantizes no int32. Each runtime rounds it there again."""

    def _store(self, site: Site, layer: Any, reshapes_input: bool) -> list[Any]:
        grid, producer = site.input_grids[0], site.producers[0]
        is_direct = producer is not None and producer.quantizes and not reshapes_input
        repeats = grid is not None and not is_direct and _obstacle(grid) is None
        self.input: Any = SignedCodes(site, grid, clips=False) if grid and repeats else nn.Identity()
        self.weight = _weight(site, axis=0)
        self.bias: Constant | Floats | None = None if site.bias is None else Floats(site.bias.data)
        return []

    def _warn_of(self, reasons: list[Any]) -> None:
        """Those are about ONNX Runtime's kernels."""


class Int8ConvHandler(_Matrix, matrix.ConvHandler):
    pass


class Int8LinearHandler(_Matrix, matrix.LinearHandler):
    def _product(self, site: Site, weight: Any) -> None:
        """Those are ONNX Runtime's own kernels."""

    def symbolic_execution(self, x: Tensor) -> Tensor:
        rows = self.input(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        y = gemm(rows, self.weight(), None if self.bias is None else self.bias(), transB=1)
        return y if x.dim() == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


class _Floating(nn.Module):
    def _store(self, site: Site, axis: int) -> None:
        self.weight, self.bias = _weight(site, axis), None if site.bias is None else Floats(site.bias.data)

    def _warn_of_float(self) -> None:
        """That is about ONNX Runtime's kernels."""


class Int8ConvTransposeHandler(_Floating, floating.ConvTransposeHandler):
    pass


class Int8ScaleBiasHandler(_Floating, floating.ScaleBiasHandler):
    pass


class Int8EmbeddingHandler(floating.EmbeddingHandler):
    pass


class Int8Manager(RuntimeManager):
    """Symmetric int8 Q/DQ in standard ONNX, for TensorRT, OpenVINO and other runtimes.

    Args:
        dynamic_axes: As for the `standard` target.
    """

    name = "int8"
    executor = f"ONNX Runtime {onnxruntime.__version__}, node by node"
    handlers = (
        *(Int8ActivationHandler, Int8ConvHandler, Int8ConvTransposeHandler, Int8LinearHandler, Int8ScaleBiasHandler),
        *(
            AvgPoolHandler,
            MaxPoolHandler,
            PlainHandler,
            UpsampleHandler,
            floating.HadamardHandler,
            Int8EmbeddingHandler,
        ),
    )
    onnx_passes = ("eliminate_unused_initializer",)
    recipe = Recipe(activation=Int(8, signed=True))
    optimizes_graph = False
