"""Pools, torch's own layers included: its exporter drops `divisor_override`, and miscounts the windows of `ceil_mode`.

`ceil_mode` is written as padding at the end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, max_pool, torch_pads
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d

Geometry = type[Kernel1dApplHandler] | type[Kernel2dApplHandler]


class _MaxPoolHandler(ONNXBaseHandler):
    _geometry: Geometry

    def prepare_for_export(self, site: Site) -> None:
        self.with_indices = site.layer if site.output_shape is None else None
        self.window = self._geometry.window(site) if self.with_indices is None else {}

    def symbolic_execution(self, x: Tensor) -> Any:
        if self.with_indices is not None:
            return self.with_indices(x)
        window = self.window
        kernel, pads = window["kernel_shape"], window["pads"]
        if x.dim() == len(kernel) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if any(pad >= size for pad, size in zip(pads, kernel * 2, strict=True)):  # ONNX Runtime refuses such pads
            x, window = F.pad(x, torch_pads(pads), value=-torch.inf), {**window, "pads": [0] * len(pads)}
        return max_pool(x, **window)


class MaxPool1dHandler(_MaxPoolHandler):
    handled_layer = (QuantMaxPool1d, nn.MaxPool1d)
    _geometry = Kernel1dApplHandler


class MaxPool2dHandler(_MaxPoolHandler):
    handled_layer = (QuantMaxPool2d, nn.MaxPool2d)
    _geometry = Kernel2dApplHandler


class AvgPool2dHandler(ONNXBaseHandler):
    """AveragePool where that is torch's arithmetic; else the windows' sums, divided as torch divides them."""

    handled_layer = (QuantAvgPool2d, nn.AvgPool2d)

    def prepare_for_export(self, site: Site) -> None:
        layer = site.layer
        assert isinstance(layer, nn.AvgPool2d)
        self.window = window = Kernel2dApplHandler.window(site)
        self.options = (window["kernel_shape"], window["strides"], window["pads"][:2], False, layer.count_include_pad)
        self.is_plain = window["pads"][:2] == window["pads"][2:] and not layer.divisor_override
        if not self.is_plain:
            channels, *size = site.input_shapes[0][-3:]
            ones = torch.ones(1, 1, *size, dtype=torch.float64)
            counts = F.avg_pool2d(ones, *self.options[:3], layer.ceil_mode, divisor_override=1)
            self.divisors = nn.Buffer((counts / nn.AvgPool2d.forward(layer, ones)).round().float())
            self.ones = nn.Buffer(torch.ones(channels, 1, *window["kernel_shape"]))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if self.is_plain:
            return F.avg_pool2d(x, *self.options)
        return conv(x, self.ones, group=len(self.ones), **self.window) / self.divisors


class AdaptiveAvgPool2dHandler(ONNXBaseHandler):
    handled_layer = QuantAdaptiveAvgPool2d

    def prepare_for_export(self, site: Site) -> None:
        assert site.output_shape is not None
        self.size = (site.output_shape[-2], site.output_shape[-1])
        pairs = list(zip(site.input_shapes[0][-2:], self.size, strict=True))
        self.kernel = None if any(size % out for size, out in pairs) else [size // out for size, out in pairs]

    def symbolic_execution(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, self.size) if self.kernel is None else F.avg_pool2d(x, self.kernel)
