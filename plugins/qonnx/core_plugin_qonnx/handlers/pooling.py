"""Pools, torch's own layers included: its exporter drops `divisor_override`, and miscounts `ceil_mode`'s windows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import Kernel2dApplHandler, MaxPoolHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.placeholders import average_pool


class QONNXMaxPoolHandler(MaxPoolHandler):
    def prepare_for_export(self, site: Site) -> None:
        super().prepare_for_export(site)
        if set(self.window.get("dilations", [])) == {1}:  # qonnx's channels-last pool knows no such attribute
            del self.window["dilations"]


class AvgPoolHandler(ONNXBaseHandler):
    """AveragePool, never ReduceMean, where that is torch's arithmetic. Else the windows' sums, and a division."""

    handled_layer = (QuantAdaptiveAvgPool2d, QuantAvgPool2d, nn.AdaptiveAvgPool2d, nn.AvgPool2d)

    def prepare_for_export(self, site: Site) -> None:
        self.pool = pool = ordinary_pool(site)
        self.window = window = None if pool is None else Kernel2dApplHandler.window(site, pool)
        finn_notes.warn(self, finn_notes.on_average(site, window))
        self.divisors: Tensor | None
        self.register_buffer("divisors", None)
        if (
            pool is not None
            and window is not None
            and (pool.divisor_override or window["pads"][:2] != window["pads"][2:])
        ):
            self.divisors = nn.Buffer(divisors(site, pool))
            self.ones = nn.Buffer(torch.ones(site.input_shapes[0][-3], 1, *window["kernel_shape"]))

    def symbolic_execution(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if self.pool is None or self.window is None:
            assert self.site.output_shape is not None
            return F.adaptive_avg_pool2d(x, (self.site.output_shape[-2], self.site.output_shape[-1]))
        if self.divisors is not None:
            return conv(x, self.ones, group=len(self.ones), **self.window) / self.divisors
        window = {name: self.window[name] for name in ("kernel_shape", "strides", "pads")}
        return average_pool(x, count_include_pad=int(self.pool.count_include_pad), **window)


def ordinary_pool(site: Site) -> nn.AvgPool2d | None:
    """The site's pool. For an adaptive one, the ordinary pool that does the same, if there is one."""
    if isinstance(site.operation, nn.AvgPool2d):
        return site.operation
    assert site.output_shape is not None
    (height, width), (rows, columns) = site.input_shapes[0][-2:], site.output_shape[-2:]
    return None if height % rows or width % columns else nn.AvgPool2d((height // rows, width // columns))


def divisors(site: Site, pool: nn.AvgPool2d) -> Tensor:
    """What torch divides each window's sum by."""
    ones = torch.ones(1, 1, *site.input_shapes[0][-2:], dtype=torch.float64)
    counts = F.avg_pool2d(ones, pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, divisor_override=1)
    return (counts / nn.AvgPool2d.forward(pool, ones)).round().float()
