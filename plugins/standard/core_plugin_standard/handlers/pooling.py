"""Average pools, torch's own too: its exporter drops `divisor_override`, and miscounts the windows of `ceil_mode`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d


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
