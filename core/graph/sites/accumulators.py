"""The width that a layer's sums of products need, worked out from its integers."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.graph.sites.site import Site
from core.nn import WeightedLayer
from core.tensor import QuantTensor
from core.tensor.grid import sum_range
from core.tensor.quant_tensor import grid_of


def accumulator_bits(site: Site) -> int | None:
    """On the worst input, and with a bias that shares a grid with the sums. None unless those are sums of integers."""
    source, result, layer, bias = site.input_grids[0], site.output_grid, site.layer, site.bias
    weight: Any = layer._weight(source) if isinstance(layer, WeightedLayer) else site.weight
    if source is None or not (source.per_tensor or source.dynamic):
        return None
    if not all(grid is not None and grid.is_integer and grid.block is None for grid in (source, grid_of(weight))):
        return None
    # In float64, since the sums of two 32-bit formats pass int64.
    parts = _summed_together(layer, weight.codes().double() - weight.zero_point)
    reach = (source.min_code - source.max_code, source.max_code - source.min_code)  # a dynamic zero point may be any
    low, high = reach if source.dynamic and source.zero_point is not None else source.step_range
    sums = torch.stack([end for steps in parts for end in sum_range(steps, low, high)])
    if isinstance(bias, QuantTensor) and result is not None:  # its step is the finer of the products' and the bias's
        step = result.scale.flatten().double()
        sums = sums * (source.scale.reshape(()) * weight.scale.flatten() / step).round()
        offsets = (bias.codes().double() - bias.zero_point) * (bias.scale.flatten() / step).round()
        sums = torch.cat([sums, sums + offsets])
    return max(int(sums.max()), -int(sums.min()) - 1, 0).bit_length() + 1


def _summed_together(layer: Any, steps: Tensor) -> Iterator[Tensor]:
    """The weights that meet in one sum, by output. In a transposed convolution, the stride deals them out."""
    if not getattr(layer, "transposed", False):
        yield steps.flatten(1)
        return
    periods = [stride // math.gcd(stride, gap) for stride, gap in zip(layer.stride, layer.dilation, strict=True)]
    for starts in itertools.product(*map(range, periods)):
        taps: Any = [slice(start, None, period) for start, period in zip(starts, periods, strict=True)]
        yield steps[:, :, *taps].flatten(1)
