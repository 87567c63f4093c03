"""Handlers for layers without weights, which most ONNX targets write alike."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import nn as qnn
from core.backend.claims import EVERY_GRID
from core.backend.onnx.handlers import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, global_average_pool, max_pool, torch_pads
from core.errors import UnsupportedError
from core.graph.signatures import named_arguments
from core.graph.sites.site import Site
from core.nn.merge import QuantProduct

_NEEDS_SIZES = "{} is written for one size of its input, which `dynamic_axes` sets free."
_FIX_SIZES = "Change the layer, or export one file for each size."


class PlainHandler(ONNXBaseHandler):
    """Writes an Add, a Mul, a MatMul, a Concat, or nothing for a dropout. Their quantizers are sites of their own."""

    handled_layer = (qnn.QuantEltwiseAdd, qnn.QuantCat, qnn.QuantDropout, QuantProduct, qnn.QuantMatMul)
    gives_way_for = (qnn.QuantMatMul,)
    grid_kinds = EVERY_GRID

    def prepare_for_export(self, site: Site) -> None:
        pass

    def symbolic_execution(self, x: Any, other: Any = None) -> Any:
        if isinstance(layer := self.site.layer, qnn.QuantCat):
            return torch.cat(list(x), layer.dim if other is None else other)
        if isinstance(layer, qnn.QuantMatMul):
            return x @ other
        return x if other is None else x * other if isinstance(layer, QuantProduct) else x + other


class MaxPoolHandler(ONNXBaseHandler):
    """Writes a MaxPool with the attributes in `window`. torch's exporter would miscount the windows of `ceil_mode`."""

    handled_layer = (qnn.QuantMaxPool1d, qnn.QuantMaxPool2d, nn.MaxPool1d, nn.MaxPool2d)
    grid_kinds = EVERY_GRID

    def prepare_for_export(self, site: Site) -> None:
        self.with_indices = site.layer if site.output_shape is None else None
        geometry = Kernel1dApplHandler if isinstance(site.layer, nn.MaxPool1d) else Kernel2dApplHandler
        self.window = geometry.window(site) if self.with_indices is None else {}
        if site.has_free_sizes and self.window and getattr(site.layer, "ceil_mode", False):
            self._pad_for_any_size()

    def _pad_for_any_size(self) -> None:
        """A stride less one at the end stands for `ceil_mode`, unless a window could then lie wholly in the padding."""
        kernel, strides, dilations, pads = self.window.values()
        for dim, (size, stride, gap) in enumerate(zip(kernel, strides, dilations, strict=True)):
            if pads[dim] + stride > (size - 1) * gap + 1:
                raise UnsupportedError(_NEEDS_SIZES.format("`ceil_mode` with this padding"), _FIX_SIZES)
            pads[len(kernel) + dim] = pads[dim] + stride - 1

    def symbolic_execution(self, x: Tensor) -> Any:
        if self.with_indices is not None:
            return self.with_indices(x)
        window = self.window
        kernel, pads = window["kernel_shape"], window["pads"]
        if x.dim() == len(kernel) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if any(pad >= size for pad, size in zip(pads, kernel * 2, strict=True)):  # ONNX Runtime refuses such pads
            x, window = F.pad(x, torch_pads(pads), value=-torch.inf), window | {"pads": [0] * len(pads)}
        return max_pool(x, **window)


class AvgPoolHandler(ONNXBaseHandler):
    """Writes an AveragePool where that is torch's arithmetic; else the windows' sums, divided as torch divides them.

    torch's exporter would drop `divisor_override`, and miscount the windows of `ceil_mode`.
    """

    handled_layer: ClassVar[Any] = (qnn.QuantAdaptiveAvgPool2d, qnn.QuantAvgPool2d, nn.AvgPool2d)
    grid_kinds = EVERY_GRID

    def prepare_for_export(self, site: Site) -> None:
        self.is_global = site.has_free_sizes and getattr(site.operation, "output_size", None) in (1, (1, 1), [1, 1])
        is_plain = isinstance(given := site.operation, nn.AvgPool2d) and not (given.ceil_mode or given.divisor_override)
        if site.has_free_sizes and not (self.is_global or is_plain):
            raise UnsupportedError(_NEEDS_SIZES.format("this pool"), "Use a global or a plain pool, or one size.")
        self.pool = pool = self.ordinary(site)
        self.window = window = {} if pool is None else Kernel2dApplHandler.window(site, pool)
        if pool is not None and (pool.divisor_override or window["pads"][:2] != window["pads"][2:]):
            self.divisors = nn.Buffer(self.divisors_of(site, pool))
            self.ones = nn.Buffer(torch.ones(site.input_shapes[0][-3], 1, *window["kernel_shape"]))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if self.is_global:
            return global_average_pool(x)
        if self.pool is None:
            return F.adaptive_avg_pool2d(x, self.site.operation.output_size)
        if self._buffers:
            return conv(x, self.ones, group=len(self.ones), **self.window) / self.divisors
        return self.average(x, self.pool)

    def average(self, x: Tensor, pool: nn.AvgPool2d) -> Tensor:
        """The AveragePool node."""
        kernel, strides, pads = (self.window[name] for name in ("kernel_shape", "strides", "pads"))
        return F.avg_pool2d(x, kernel, strides, pads[:2], False, pool.count_include_pad)

    @staticmethod
    def ordinary(site: Site) -> nn.AvgPool2d | None:
        """The site's pool. For an adaptive one, the ordinary pool that does the same, if there is one."""
        if isinstance(site.operation, nn.AvgPool2d):
            return site.operation
        (height, width), (rows, columns) = site.input_shapes[0][-2:], list(site.output_shape or ())[-2:]
        return None if height % rows or width % columns else nn.AvgPool2d((height // rows, width // columns))

    @staticmethod
    def divisors_of(site: Site, pool: nn.AvgPool2d) -> Tensor:
        """What torch divides each window's sum by."""
        ones = torch.ones(1, 1, *site.input_shapes[0][-2:], dtype=torch.float64)
        counts = F.avg_pool2d(ones, pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, divisor_override=1)
        return (counts / nn.AvgPool2d.forward(pool, ones)).round().float()


class UpsampleHandler(ONNXBaseHandler):
    """Writes a Resize, or a Gather for each dimension where the nearest modes do not simply repeat each value.

    There, a pixel can lie on the border between two, and each consumer's float arithmetic takes its own side.
    """

    handled_layer = (qnn.QuantUpsample, nn.Upsample, F.interpolate)
    grid_kinds = EVERY_GRID

    def prepare_for_export(self, site: Site) -> None:
        given: Any = vars(site.layer) if site.layer else named_arguments(F.interpolate, site.args, site.kwargs)
        sizes = site.input_shapes[0][2:] if given.get("mode", "nearest").startswith("nearest") else ()
        self.counts_places = site.has_free_sizes and bool(sizes) and given.get("size") is not None
        self.offset = 0.5 if given.get("mode") == "nearest-exact" else 0.0
        picks = [_picked(site, dim) for dim in range(2, 2 + len(sizes))] if site.constants[0] is None else []
        repeats = (torch.arange(size).repeat_interleave(len(x) // size) for x, size in zip(picks, sizes, strict=False))
        if not self.counts_places and not all(map(torch.equal, picks, repeats)):
            if site.has_free_sizes:
                raise UnsupportedError(_NEEDS_SIZES.format("a `scale_factor` that is no whole number"), _FIX_SIZES)
            for dim, indices in enumerate(picks, 2):
                self.register_buffer(f"indices_{dim}", indices)

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Tensor:
        x: Tensor = args[0] if args else kwargs["input"]
        layer: Any = self.site.layer
        if self.counts_places:
            given: Any = named_arguments(F.interpolate, args, kwargs) if layer is None else vars(layer)
            size = given["size"]
            return self._gathered(x, size if isinstance(size, tuple | list) else [size] * (x.dim() - 2))
        if not self._buffers:
            result: Tensor = F.interpolate(*args, **kwargs) if layer is None else nn.Upsample.forward(layer, x)
            return result
        for dim, indices in enumerate(self.buffers(), 2):
            x = x.index_select(dim, indices)
        return x

    def _gathered(self, x: Tensor, sizes: Any) -> Tensor:
        """With places that the file works out, in torch's arithmetic."""
        for dim, size in enumerate(sizes, 2):
            before, after = (torch.full((), each, dtype=torch.float32) for each in (x.shape[dim], size))
            places = ((torch.arange(size).float() + self.offset) * (before / after)).floor()
            x = x.index_select(dim, torch.minimum(places, before - 1).long())
        return x


def _picked(site: Site, dim: int) -> Tensor:
    """For each place of the result along `dim`, the input's place that it comes from."""
    shape = site.input_shapes[0]
    places = torch.arange(shape[dim], dtype=torch.float32).view(-1, *[1] * (len(shape) - dim - 1))
    result: Tensor = site.call(places.expand(shape).contiguous())
    return result.movedim(dim, -1)[(0,) * (len(shape) - 1)].long()
