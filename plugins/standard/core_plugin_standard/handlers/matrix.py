"""Convolutions and linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid
from core.backend import Site, sum_range
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, torch_pads
from core.nn import QuantConv1d, QuantConv2d, QuantLinear
from core_plugin_standard.handlers.kernels import Reason, input_reason, output_reason, weight_reason
from core_plugin_standard.placeholders import gemm
from core_plugin_standard.storage import INT32, Codes, Constant, Floats, fits_uint8, stored_weight

Layer = QuantConv1d | QuantConv2d | QuantLinear

_FLOAT_BIAS = ("its bias is not an integer on the accumulator's grid", "Set `bias_quant=IntBias()`, or `bias=False`.")
_OVERFLOW = ("its sums could overflow 32 bits", "Use fewer bits for the weights or the input, or split the layer.")
_UNSIGNED = (
    "its weights are stored as uint8, since int8 could saturate on a CPU without VNNI. On one with VNNI, the layer "
    "takes 2 to 3 times as long as with int8.",
    "Set its `weight_quant` to `Int(8, per_channel=True, pair_limit=128)`, after loading any checkpoint.",
)


class _MatrixHandler(ONNXBaseHandler):
    weight: Constant | Floats
    bias: Constant | Floats | None

    def _store(self, site: Site, layer: Layer, reshapes_input: bool) -> list[Reason | None]:
        """Keeps the weight and the bias, and returns what stands between them and an integer kernel."""
        grid, producer = site.input_grids[0], site.producers[0]
        # A kernel is fused only with a DequantizeLinear right before it. Quantizing values on the grid loses nothing.
        is_direct = producer is not None and producer.quantizes and not reshapes_input
        self.input = (
            Codes(grid, narrows=False) if grid is not None and fits_uint8(grid) and not is_direct else nn.Identity()
        )
        bias = site.bias
        self.bias = None if bias is None else Floats(bias.data)
        if layer.weight_quant is None:
            self.weight = Floats(layer.weight)
            return [("its weights are not quantized", "Set `weight_quant`.")]
        weight_grid = site.weight.grid
        inputs, outputs, groups, _ = layer.weight_layout
        is_depthwise = inputs == outputs == groups  # its kernel widens each product
        self.weight = stored_weight(layer.weight, weight_grid, allow_bytes=True, pairs=not is_depthwise)
        is_conv = not isinstance(layer, QuantLinear)
        reasons = [input_reason(site), weight_reason(self.weight, needs_one_zero_point=is_conv)]
        if grid is None or any(reasons):
            return [*reasons, _FLOAT_BIAS if bias is not None and layer.bias_quant is None else None]
        assert isinstance(self.weight, Constant)
        scale = grid.scale.detach().reshape(()) * self.weight.scale
        codes = None if bias is None or layer.bias_quant is None else _bias_codes(layer.bias, bias.grid, scale)
        low, high = sum_range(weight_grid.steps(layer.weight), grid.min_code, grid.max_code)
        if (high - low + (0 if codes is None else codes.abs())).max() > INT32.max:
            self.weight = stored_weight(layer.weight, weight_grid, allow_bytes=False)
            return [_OVERFLOW]
        if codes is not None:
            self.bias = Constant(codes, scale, 0, torch.int32)
        return [_FLOAT_BIAS if isinstance(self.bias, Floats) else None]

    def _warn_of(self, reasons: list[Reason | None]) -> None:
        if found := [reason for reason in reasons if reason is not None]:
            causes, remedies = zip(*found, strict=True)
            because = ", and ".join(causes)
            self.warn(f"part or all of it runs in float, outside an integer kernel, as {because}.", " ".join(remedies))
        elif isinstance(self.weight, Constant) and self.weight.codes.dtype == torch.uint8:
            self.warn(*_UNSIGNED)


def _bias_codes(bias: Any, grid: Grid, scale: Tensor) -> Tensor | None:
    """The bias in steps of the accumulator, if it is a whole number of them."""
    ratio = grid.scale.detach().double() / scale.double()
    return (grid.steps(bias) * ratio).long() if bool((ratio == ratio.round()).all()) else None


class LinearHandler(_MatrixHandler):
    """Writes Gemm: a MatMul with quantized weights becomes MatMulNBits, which rounds its input to 8 bits unasked."""

    handled_layer = QuantLinear

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, QuantLinear)
        self._warn_of(self._store(site, site.layer, reshapes_input=len(site.input_shapes[0]) != 2))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        rows = self.input(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        if isinstance(self.bias, Floats):  # added afterwards, so that the product can still be an integer kernel
            y: Tensor = gemm(rows, self.weight(), transB=1) + self.bias()
        else:
            y = gemm(rows, self.weight(), None if self.bias is None else self.bias(), transB=1)
        return y if x.dim() == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


class ConvHandler(_MatrixHandler):
    handled_layer = (QuantConv1d, QuantConv2d)

    def prepare_for_export(self, site: Site) -> None:
        layer, geometry = site.layer, Kernel1dApplHandler if site.is_a(QuantConv1d) else Kernel2dApplHandler
        assert isinstance(layer, QuantConv1d | QuantConv2d)
        self.mode, self.pads = layer.padding_mode, geometry.padding(layer)
        self.attributes: dict[str, Any] = {
            "kernel_shape": geometry.kernel_shape(layer),
            "strides": geometry.stride(layer),
            "dilations": geometry.dilation(layer),
            "pads": self.pads if self.mode == "zeros" else [0] * len(self.pads),
            "group": layer.groups,
        }
        self.has_batch = len(site.input_shapes[0]) == layer.weight.dim()
        reasons = self._store(site, layer, reshapes_input=self.mode != "zeros" or not self.has_batch)
        self._warn_of([*reasons, output_reason(site)])

    def symbolic_execution(self, x: Tensor) -> Tensor:
        x = x if self.has_batch else x.unsqueeze(0)
        if self.mode != "zeros":
            x = F.pad(x, torch_pads(self.pads), self.mode)
        y = conv(self.input(x), self.weight(), None if self.bias is None else self.bias(), **self.attributes)
        return y if self.has_batch else y.squeeze(0)
