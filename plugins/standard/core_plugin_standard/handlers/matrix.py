"""Convolutions and linear layers."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, QuantTensor
from core.backend import Site, sum_range
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, Kernel3dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, torch_pads
from core.nn import QuantConv1d, QuantConv2d, QuantConv3d, QuantLinear
from core_plugin_standard import dynamic, nbits
from core_plugin_standard.handlers.kernels import Reason, input_reason, output_reason, weight_reason
from core_plugin_standard.placeholders import gemm
from core_plugin_standard.storage import (
    GRID_KINDS,
    INT32,
    Codes,
    Constant,
    Floats,
    Scaled,
    Stored,
    fits_uint8,
    stored_weight,
)

Layer = QuantConv1d | QuantConv2d | QuantConv3d | QuantLinear

GEOMETRIES = (Kernel1dApplHandler, Kernel2dApplHandler, Kernel3dApplHandler)
_NARROW_BITS, _LEAST_INPUTS = 4, 32  # without groups, MatMulNBits saves memory only within these

_FLOAT_BIAS = ("its bias is not an integer on the accumulator's grid", "Set `bias_quant=IntBias()`, or `bias=False`.")
_OVERFLOW = ("its sums could overflow 32 bits", "Use fewer bits for the weights or the input, or split the layer.")
_UNSIGNED = (
    "its weights are stored as uint8, since int8 could saturate on a CPU without VNNI. On one with VNNI, the layer "
    "takes 2 to 3 times as long as with int8.",
    "Set its `weight_quant` to `Int(8, per_channel=True, pair_limit=128)`, after loading any checkpoint.",
)


class _MatrixHandler(ONNXBaseHandler):
    weight: Stored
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
        if weight_grid.is_integer and (grid is None or grid.dynamic is not None):
            self.weight = Scaled(site.weight)
            return [input_reason(site)]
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
    """Writes a kernel by name, or else Gemm: the runtime would round the input of a MatMul with quantized weights."""

    handled_layer = QuantLinear
    grid_kinds = GRID_KINDS
    product: nn.Module

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, QuantLinear)
        product = self._product(site, site.weight) if isinstance(site.weight, QuantTensor) else None
        if product is None:
            self._warn_of(self._store(site, site.layer, reshapes_input=len(site.input_shapes[0]) != 2))
        else:
            self.product, self.bias = product, None if site.bias is None else Floats(site.bias.data)

    def _product(self, site: Site, weight: QuantTensor) -> nn.Module | None:
        """The kernel for dynamic scales or packed weights. One that rounds its input takes it unrounded."""
        grid, producer, block = site.input_grids[0], site.producers[0], nbits.block_for(weight)
        if block is None:
            return None
        groups = weight.grid.block
        if grid is not None and producer is not None and producer.quantizes and dynamic.is_plain(grid):
            shape, size = site.input_shapes[0], grid.block and grid.block[-1]
            if not size and groups is None and dynamic.token_start(grid, shape) == len(shape) - 1:
                return self._by_token(site, grid)
            fits = size in nbits.BLOCKS and grid.name == "int8" and (groups is None or groups[-1] % size == 0)
            if size and fits and nbits.rounds_as_stated(nbits.container_bits(weight.grid), size):
                self.takes_encoded = True
                return nbits.NBitsProduct(weight, size, rounds_input=True)
        is_narrow = weight.bit_width <= _NARROW_BITS and weight.shape[1] >= _LEAST_INPUTS
        if groups is None and (fits_uint8(grid) or not is_narrow):
            return None
        remedy = f"Give it `input_quant=Int(8, dynamic=True, group_size={block})`, for the integer kernel."
        self.warn("its weights stay packed, but it multiplies in float, which is slow for a few rows.", remedy)
        return nbits.NBitsProduct(weight, block, rounds_input=False)

    def _by_token(self, site: Site, grid: Grid) -> nn.Module | None:
        stored = stored_weight(
            site.weight.value, attrs.evolve(site.weight.grid, rounding="half_even"), True, pairs=True
        )
        low, high = sum_range(stored.codes, 0, 255)  # type: ignore[arg-type]
        if not isinstance(stored, Constant) or (high - low).max() > INT32.max:
            return None
        if stored.codes.dtype == torch.uint8:
            self.warn(*_UNSIGNED)
        self.takes_encoded = True
        return (dynamic.TokenProduct if grid.zero_point is None else dynamic.ShiftedTokenProduct)(grid, stored)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        if "product" in self._modules:
            return self.product(x) if self.bias is None else self.product(x) + self.bias()  # type: ignore[no-any-return]
        rows = self.input(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        if isinstance(self.bias, Floats):  # added afterwards, so that the product can still be an integer kernel
            y: Tensor = gemm(rows, self.weight(), transB=1) + self.bias()
        else:
            y = gemm(rows, self.weight(), None if self.bias is None else self.bias(), transB=1)
        return y if x.dim() == 2 else y.reshape(*x.shape[:-1], y.shape[-1])


class ConvHandler(_MatrixHandler):
    handled_layer = (QuantConv1d, QuantConv2d, QuantConv3d)
    gives_way_for = (QuantConv3d,)
    grid_kinds = GRID_KINDS

    def prepare_for_export(self, site: Site) -> None:
        layer, geometry = site.layer, GEOMETRIES[site.weight.dim() - 3]
        assert isinstance(layer, QuantConv1d | QuantConv2d | QuantConv3d)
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
