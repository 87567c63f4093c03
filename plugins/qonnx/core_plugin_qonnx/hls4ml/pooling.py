"""Max pools and average pools, on images and on sequences."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import conv, max_pool
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d
from core_plugin_qonnx.hls4ml.sites import require_rank
from core_plugin_qonnx.nodes import Mul, Stored

_ON_SEQUENCES = nn.AvgPool1d | nn.MaxPool1d | nn.AdaptiveAvgPool1d | nn.AdaptiveMaxPool1d
_RENAME = (
    "Use `io_parallel`, or call `model.rename_tensor(node.output[0], node.name)` for each Reshape after the cleanup."
)
_TILE = "Use an `output_size` that divides the input's size."


class _PoolHandler(ONNXBaseHandler):
    """Reads a pool's `window`, as ONNX's attributes."""

    def prepare_for_export(self, site: Site) -> None:
        pool = site.operation
        if site.output_shape is None:
            raise UnsupportedError("hls4ml's pools give no indices.", "Use `return_indices=False`.")
        if not isinstance(pool, nn.Module):
            remedy = "Pool or average over all dimensions after the channels. Across channels, use a 1x1 convolution."
            raise UnsupportedError("hls4ml pools only within a channel, with windows of a fixed size.", remedy)
        self.is_sequence = isinstance(pool, _ON_SEQUENCES)
        require_rank(site, 3 if self.is_sequence else 4)
        reader = Kernel1dApplHandler if self.is_sequence else Kernel2dApplHandler
        self.window = _tiles(site) if hasattr(pool, "output_size") else reader.window(site, pool)


class MaxPoolHandler(_PoolHandler):
    """hls4ml misreads a 1-D MaxPool, so a sequence is pooled as an image of height 1."""

    handled_layer = (
        *(QuantMaxPool1d, QuantMaxPool2d, nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
        *torch_functions("max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d"),
    )
    gives_way_for = handled_layer

    def prepare_for_export(self, site: Site) -> None:
        super().prepare_for_export(site)
        if max(self.window.pop("dilations")) > 1 or any(self.window["pads"]):
            cause = "hls4ml's pools have no padding and no dilation."
            raise UnsupportedError(cause, "Use `padding=0`, `dilation=1` and no `ceil_mode`.")
        if self.window["strides"] != self.window["kernel_shape"]:
            self.warn("with `io_stream`, hls4ml needs a stride as large as the kernel.", "Use `io_parallel`.")
        if self.is_sequence:
            self.window = {name: [1, *self.window[name]] for name in ("kernel_shape", "strides")} | {"pads": [0] * 4}
            self.warn("with `io_stream`, hls4ml raises a KeyError at the Reshape nodes round it.", _RENAME)

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_sequence:
            return _as_sequence(max_pool(_as_image(input), **self.window))
        return max_pool(input, **self.window)


class AvgPoolHandler(_PoolHandler):
    """A depthwise convolution: qonnx cannot turn AveragePool channels-last, and hls4ml misreads GlobalAveragePool."""

    handled_layer = (
        *(QuantAdaptiveAvgPool2d, QuantAvgPool2d, nn.AdaptiveAvgPool2d, nn.AvgPool2d),
        *(nn.AdaptiveAvgPool1d, nn.AvgPool1d),
        *torch_functions("adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d mean"),
    )
    gives_way_for = handled_layer

    def prepare_for_export(self, site: Site) -> None:
        super().prepare_for_export(site)
        if site.is_a(*torch_functions("mean")):
            self.window["strides"] = [1] * len(self.window["strides"])
        found = self._divisor(site)
        share, is_exact = 1 / found, math.frexp(float(found))[0] == 0.5
        self.after = nn.Identity() if is_exact else Mul(share)
        step = share if is_exact else torch.ones(())
        weight = step.expand(site.input_shapes[0][1], 1, *self.window["kernel_shape"])
        self.weight = Stored(weight, Grid(scale=step, bits=1, signed=False))
        following = None if site.next is None else site.next.output_grid
        if not is_exact and not (following is not None and following.shift is not None):
            message = f"hls4ml cannot divide by {float(found):g} exactly, so a value on a rounding boundary may differ."
            other = "" if self.is_sequence else ", or `output_quant=Trunc(bits)`"
            self.warn(message, f"Use windows whose size is a power of two{other}.")

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight = self.weight()
        y: Tensor = self.after(conv(input, weight, group=len(weight), **self.window))
        return y if y.shape == self.site.output_shape else y.flatten(1)

    def _divisor(self, site: Site) -> Tensor:
        """What torch divides each window's sum by."""
        pool, kernel = site.operation, self.window["kernel_shape"]
        if hasattr(pool, "output_size"):
            return torch.tensor(float(math.prod(kernel)))
        ones = torch.ones(1, 1, *site.input_shapes[0][2:], dtype=torch.float64)
        means = nn.AvgPool1d.forward(pool, ones) if self.is_sequence else nn.AvgPool2d.forward(pool, ones)
        counts = conv(ones.float(), torch.ones(1, 1, *kernel), group=1, **self.window)
        found: Tensor = (counts / means).round().float().unique()
        if len(found) > 1:
            cause = "its windows differ in size, and hls4ml has one divisor for all."
            raise UnsupportedError(cause, "Use `count_include_pad=True` and no `ceil_mode`.")
        return found.reshape(())


def _tiles(site: Site) -> dict[str, Any]:
    """The window of an adaptive pool or a mean, which may have dropped its dimensions."""
    sizes = site.input_shapes[0][2:]
    counts = (site.output_shape or ())[2:] or [1] * len(sizes)
    if any(size % count for size, count in zip(sizes, counts, strict=True)):
        raise UnsupportedError("its windows differ in size or overlap, and hls4ml has one window and divisor.", _TILE)
    kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
    return {"kernel_shape": kernel, "strides": kernel, "dilations": [1] * len(sizes), "pads": [0, 0] * len(sizes)}


def _as_image(x: Tensor) -> Tensor:
    """Reshaped with the channels last, so that the Transposes cancel those of qonnx's conversion, and no data moves."""
    _, channels, length = x.shape
    return x.permute(0, 2, 1).reshape(1, 1, length, channels).permute(0, 3, 1, 2)


def _as_sequence(x: Tensor) -> Tensor:
    _, channels, _, length = x.shape
    return x.permute(0, 2, 3, 1).reshape(1, length, channels).permute(0, 2, 1)
