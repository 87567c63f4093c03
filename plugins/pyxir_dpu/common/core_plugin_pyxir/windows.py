"""The geometry of a pool, however it is written."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import nn

from core_plugin_pyxir.layers import pair, tiles


@attrs.frozen(kw_only=True)
class Window:
    """A pool's windows on an input of one size.

    Attributes:
        pads: Top, left, bottom and right, with what `ceil_mode` adds.
        is_global: Whether one window is the whole input.
        is_uniform: For an average, whether every window is divided by its area.
    """

    kernel: list[int]
    strides: list[int]
    pads: list[int]
    is_global: bool
    is_uniform: bool

    @property
    def is_idle(self) -> bool:
        return self.kernel == self.strides == [1, 1]


def pool_window(pool: Any, shape: Sequence[int]) -> Window | None:
    """None for an adaptive pool whose windows differ."""
    size = list(shape[-2:])
    if isinstance(pool, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
        tile = tiles(size, pool.output_size)
        return None if tile is None else pool_window(nn.MaxPool2d(tile), size)
    given = pool.kernel_size, pool.stride or pool.kernel_size, pool.padding
    kernel, strides, padding = (list(pair(x)) for x in given)
    is_global = kernel == size and not any(padding)
    if is_global:
        strides = [1, 1]
    counts = F.max_pool2d(torch.zeros(1, *size), kernel, strides, padding, ceil_mode=pool.ceil_mode).shape[1:]
    sides = zip(counts, strides, kernel, size, padding, strict=True)
    ends = [max((count - 1) * stride + reach - side - pad, pad) for count, stride, reach, side, pad in sides]
    is_uniform = not isinstance(pool, nn.AvgPool2d) or (
        ends == padding
        and (pool.count_include_pad or not any(padding))
        and pool.divisor_override in (None, kernel[0] * kernel[1])
    )
    return Window(kernel=kernel, strides=strides, pads=padding + ends, is_global=is_global, is_uniform=is_uniform)
