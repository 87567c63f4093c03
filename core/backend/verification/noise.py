"""How far float32 arithmetic may move a value: measured, by disturbing each operation that rounds.

Two executors order their sums differently, and a later batch norm or subtraction can magnify that without limit. So no
fixed tolerance is both safe and tight. An operation that cannot round is not disturbed, and then the tolerance is zero.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from core.graph.sites.site import Site
from core.tensor import QuantTensor
from core.tensor.nesting import map_leaves
from core.tensor.quant_tensor import exact

EPSILON = torch.finfo(torch.float32).eps
DRAWS = 2  # each is used with both signs, so that one gets past a ReLU
_DISTURBANCE = 8 * EPSILON
_SAFETY = 4
# One element's few draws can all come out small, so it goes by the largest change among its peers. Values far larger
# than it, such as a mask's -1e9, are no peers. The smallest 1% count as if they were as large as the next.
_PEER_RATIO = 1024
# A change beyond this share of the largest value is a jump, as in argmax. It excuses its own element only.
_JUMP = 1e-3
# Executors approximate these to an absolute error, however small the result.
_APPROXIMATED = ("sigmoid", "tanh", "gelu", "silu", "mish", "erf", "soft", "selu", "celu", "glu", "logadd", "logcum")


def may_round(site: Site, result: Any) -> bool:
    """Whether the site's own arithmetic, before any quantizer, can round in float32."""
    if site.selects:
        return False
    if site.quantizes or not isinstance(result, QuantTensor):
        return True
    grids = [result.grid, *site.input_grids]
    if not all(grid is not None and grid.power_of_two for grid in grids):
        return True
    # Sums are exact below 2^24 steps. Where the format allows more, partial sums get a factor of 4 to spare.
    return result.grid.bits > 24 and bool((exact(result).abs() >= 2**22 * result.scale).any())


def disturb(value: Any, generator: torch.Generator, sign: int, site: Site | None = None) -> Any:
    """`value` with a few rounding errors' worth of noise. `site` is given for a result, and not for an operand."""
    floor = 2 * EPSILON if site is not None and _is_approximated(site) else 0.0
    if site is not None and site.inner:  # a loop's state gathers the errors of all its steps
        floor = 2 * EPSILON * (1 + len(value[0]))

    def one(item: Any) -> Any:
        x = exact(item)
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return item
        noise = (2 * torch.rand(x.shape, generator=generator, dtype=x.dtype) - 1) * (_DISTURBANCE * x.abs() + floor)
        x = x + sign * noise.nan_to_num(0.0, 0.0, 0.0)
        return QuantTensor(x, item.grid) if isinstance(item, QuantTensor) else x

    return map_leaves(one, value)


def tolerance(value: Tensor, disturbed: Iterable[Tensor]) -> Tensor:
    """For each element, how far it may be from `value`, judging by the same computation with noise."""
    change = functools.reduce(torch.maximum, ((other.double() - value.double()).abs() for other in disturbed))
    change = change.nan_to_num(0.0, 0.0, 0.0)
    if not value.is_floating_point() or not value.numel():
        return change
    size = value.nan_to_num(0.0, 0.0, 0.0).abs().flatten().double()
    smooth = change.flatten() * (change.flatten() <= _JUMP * size.max())
    nonzero = size[size > 0]
    small = nonzero.kthvalue(len(nonzero) // 100 + 1).values if len(nonzero) else 0.0
    ordered, order = size.sort()
    last_peer = torch.searchsorted(ordered, size.clamp(min=small) * _PEER_RATIO, right=True) - 1
    among_peers = smooth[order].cummax(0).values[last_peer].view(value.shape)
    return torch.maximum(change * (1 + _DISTURBANCE), _SAFETY * among_peers)


def least_tolerance(value: Tensor, elements: Tensor) -> Tensor:
    """For some elements of a result that rounds, a part of their `tolerance`: the disturbance of their largest peer."""
    size, largest = elements.abs().nan_to_num(0.0, 0.0, 0.0), max(-value.min(), value.max())
    return _DISTURBANCE * torch.where(largest <= size * _PEER_RATIO, largest, size)


def _is_approximated(site: Site) -> bool:
    what = site.operation
    name = getattr(what, "__name__", type(what).__name__).lower()
    return name == "elu" or any(word in name for word in _APPROXIMATED)
