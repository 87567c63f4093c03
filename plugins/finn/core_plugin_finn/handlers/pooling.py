"""Pools, as layers and as functions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx.ops import conv, max_pool
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantIdentity, QuantMaxPool1d, QuantMaxPool2d
from core_plugin_finn.datatypes import IntType
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.layout import spatial
from core_plugin_finn.operand import Operand, Quantization, require_exact
from core_plugin_finn.placeholders import annotate, quant_avg_pool2d, sum_width
from core_plugin_finn.streams import Step, Stream, Wire
from core_plugin_finn.windows import Window, drop_idle_padding, image_window, is_pointwise

_MEANS = torch_functions("mean")


class MaxPoolHandler(StreamHandler):
    """Pools the wire as it is. `ThresholdFirst` then moves the thresholds that follow in front of it."""

    handled_layer = (
        *(QuantMaxPool1d, QuantMaxPool2d, nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
        *torch_functions("max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d"),
    )

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        operand.to_integers()
        self.window = window = image_window(site, _pool_of(site))
        drop_idle_padding(site, window)
        if max(window.pop("dilations")) > 1:
            raise UnsupportedError("FINN's pools ignore dilation.", "Use `dilation=1`.")
        if any(stride > size for stride, size in zip(window["strides"], window["kernel_shape"], strict=True)):
            cause = "its stride is larger than its kernel, so FINN would leave it in software."
            raise UnsupportedError(cause, "Use a stride no larger than the kernel.")
        operand.to_rising()
        stream = operand.stream.shared()
        if any(window["pads"]) and (stream.wire.datatype is None or stream.wire.datatype.signed or stream.learned):
            raise UnsupportedError(
                "its windows reach beyond the edge, and FINN pads with zeros, which would beat negative values.",
                "Put an unsigned activation such as QuantReLU right before it, or use `padding=0` and no `ceil_mode`.",
            )
        return stream

    def compute(self, *tensors: Tensor) -> Tensor:
        return max_pool(spatial(tensors[0]), **self.window)


class AvgPoolHandler(StreamHandler):
    """Sums each window: in QuantAvgPool2d where FINN builds that right, else in a depthwise convolution of ones."""

    handled_layer = (
        *(QuantAvgPool2d, QuantAdaptiveAvgPool2d, nn.AvgPool1d, nn.AvgPool2d),
        *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
        *torch_functions("mean avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d"),
    )

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        operand.require_channels()
        pool = _pool_of(site)
        self.window = window = _whole(operand.shape) if site.function in _MEANS else image_window(site, pool)
        area, is_padded = math.prod(window["kernel_shape"]), any(window["pads"])
        divisor = getattr(pool, "divisor_override", None) or area
        overhangs = window["pads"][:2] != window["pads"][2:]
        if (overhangs or (is_padded and not pool.count_include_pad)) and not getattr(pool, "divisor_override", None):
            cause = "its windows at the edge have divisors of their own, and FINN has one for all."
            raise UnsupportedError(cause, "Use `count_include_pad=True` and no `ceil_mode`, or a `divisor_override`.")
        drop_idle_padding(site, window)
        area = math.prod(window["kernel_shape"])
        affine = operand.stream.affine() if operand.stream.wire.whole and not is_padded else None
        gain, offset = affine or (operand.to_multiples(), torch.zeros(1))
        given = operand.stream.wire
        low, high = given.low.clamp(max=0) * area, given.high.clamp(min=0) * area
        sums = Wire(low=low, high=high, gain=gain, offset=offset * area, reshaped=len(site.output_shape or ()) == 2)
        require_exact(sums)
        self.attributes = self._native(given, sums)
        if self.attributes is None and not is_pointwise(window):
            self.ones = nn.Buffer(torch.ones(operand.shape[1], 1, *window["kernel_shape"]))
        elif self.attributes and (truncated := self._absorb_truncation(site, sums.gain / divisor, self.attributes)):
            return Stream(truncated)
        return Stream(sums, (Step(name=site.name, apply=lambda table: table / divisor, channels=1, affine=True),))

    def compute(self, *tensors: Tensor) -> Tensor:
        x = spatial(tensors[0])
        if self.attributes is not None:
            x = quant_avg_pool2d(x, **self.attributes)
        elif not is_pointwise(self.window):
            x = conv(x, annotate(self.ones, finn_datatype="INT2"), group=len(self.ones), **self.window)
        shape = self.last_site.output_shape
        return x.reshape(shape) if shape is not None and len(shape) == 2 else x

    def _native(self, given: Wire, sums: Wire) -> dict[str, Any] | None:
        """QuantAvgPool2d's attributes for the plain sums, if it can give them."""
        (kernel, width), (stride, across) = self.window["kernel_shape"], self.window["strides"]
        is_plain = (kernel, stride) == (width, across) and kernel >= max(stride, 2) and not any(self.window["pads"])
        if given.datatype is None or not is_plain:
            return None
        bits, signed = given.datatype.bits, given.datatype.signed
        accumulator = IntType(sum_width(bits, kernel), signed)
        if sums.low.min() < accumulator.low or sums.high.max() > accumulator.high:
            return None
        sums.datatype = accumulator
        return {"kernel": kernel, "stride": stride, "ibits": bits, "obits": accumulator.bits, "signed": int(signed)}

    def _absorb_truncation(self, site: Site, scale: Tensor, attributes: dict[str, Any]) -> Wire | None:
        """Takes over a `Trunc` that drops just the bits that the node would."""
        following = site.next
        if following is None or not isinstance(following.layer, QuantIdentity) or site.debug_names:
            return None
        grid = following.output_grid
        if grid is None or grid.shift is None or grid.bits < 2 or grid.signed != attributes["signed"]:
            return None
        assert following.output_shape is not None
        wire = Quantization(grid, len(following.output_shape)).wire()
        drops_as_many = attributes["obits"] - grid.bits == grid.shift
        if not (drops_as_many and torch.allclose(wire.gain, scale * 2**grid.shift, atol=0)):
            return None
        self.absorb(following)
        attributes["obits"] = grid.bits
        return wire


def _pool_of(site: Site) -> nn.Module:
    """A layer with the site's geometry. That of an adaptive pool is the ordinary one that does the same."""
    shape, result = site.input_shapes[0], site.output_shape
    assert result is not None
    if not isinstance(site.operation, nn.Module):
        raise UnsupportedError("FINN averages only within a channel.", "Take the mean over all spatial dimensions.")
    if hasattr(site.operation, "kernel_size") or site.is_a(*_MEANS):
        return site.operation
    if shape[1] != result[1] or any(size % count for size, count in zip(shape[2:], result[2:], strict=True)):
        raise UnsupportedError("its windows differ in size.", "Choose an output size that divides the input's.")
    kernel: Any = tuple(size // count for size, count in zip(shape[2:], result[2:], strict=True))
    return nn.AvgPool2d(kernel)


def _whole(shape: torch.Size) -> Window:
    kernel = [*shape[2:], 1][:2]
    return {"kernel_shape": kernel, "strides": kernel, "dilations": [1, 1], "pads": [0] * 4}
