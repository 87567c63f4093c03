"""What FINN refuses, leaves in software or computes wrongly when it converts a QONNX file.

The file is right as QONNX, so these are warnings.
"""

import math
from collections.abc import Iterable, Iterator

from torch import nn

from core import Grid, QuantTensor
from core.backend import BaseHandler, Site, torch_functions
from core.backend.onnx import AvgPoolHandler, Kernel2dApplHandler

_REMEDY = "For FINN, use the target 'finn'. Other readers of QONNX are not affected."
_MEANS = torch_functions("mean adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d")


def warn(handler: BaseHandler, notes: Iterable[str]) -> None:
    for note in notes:
        handler.warn(f"if FINN reads this file, it {note}.", _REMEDY)


def follows_relu(site: Site) -> bool:
    """Whether the node before the site's quantizer is a Relu."""
    before = site.producers[0]
    is_bare = site.is_a(nn.Identity) and before is not None and not before.quantizes
    return isinstance((before if before and is_bare else site).operation, nn.ReLU)


def pooled_count(site: Site, grid: Grid) -> int | None:
    """The size of the window before a Trunc, if FINN can merge the two.

    It does so where a Mul by that size stands between them, and then works out the shift in its own way.
    """
    kernel = None if site.producers[0] is None else _square_kernel(site.producers[0])
    if kernel is None:
        return None
    count, bits = kernel**2, grid.bits + (grid.shift or 0)
    input_bits = math.floor(math.log2(2**bits / count))
    return count if input_bits > 0 and ((2**input_bits - 1) * count).bit_length() == bits else None


def _square_kernel(site: Site) -> int | None:
    """The kernel of an average pool that is square and unpadded."""
    pool = AvgPoolHandler.ordinary(site) if isinstance(site.layer, nn.AvgPool2d | nn.AdaptiveAvgPool2d) else None
    if pool is None or pool.divisor_override:
        return None
    window = Kernel2dApplHandler.window(site, pool)
    is_square = all(len(set(window[name])) == 1 for name in ("kernel_shape", "strides"))
    return int(window["kernel_shape"][0]) if is_square and not any(window["pads"]) else None


def on_activation(site: Site, grid: Grid) -> Iterator[str]:
    before = site.producers[0]
    if grid.kind == "float":
        yield "refuses a minifloat"
    elif grid.kind == "binary":
        if before is not None and isinstance(before.layer, nn.BatchNorm1d | nn.BatchNorm2d):
            yield "fails on the thresholds of a binary activation whose batch norm has a gain near zero"
    elif grid.shift is not None:
        if before is None or not isinstance(before.layer, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
            yield "leaves a Trunc in software, unless that follows an average pool"
        elif _square_kernel(before) is not None and pooled_count(site, grid) is None:
            yield "leaves this average pool in software, since it would misjudge the width of the sums"
    elif grid.rounding != "half_even":
        yield f"ignores the rounding mode '{grid.rounding}', and computes other values with no error"
    elif grid.power_of_two:
        yield "rounds ties up, not to even, and computes other values with no error"
    if grid.zero_point is not None:
        yield "refuses a zero point"
    if grid.kind == "int" and (grid.signed or grid.narrow) and follows_relu(site):
        yield "refuses a signed or narrow quantizer after a ReLU"
    if not grid.per_tensor:
        yield "leaves the next matrix layer in software, since this scale is per channel"
    if grid.bits > 8 and grid.shift is None:
        yield "leaves the next matrix layer in software, since this quantizer has more than 8 bits"
    if before is not None and before.function in _MEANS:
        yield "leaves the average before this quantizer in software"


def on_weights(site: Site, is_padded: bool) -> Iterator[str]:
    if not isinstance(site.weight, QuantTensor):
        return
    if site.weight.grid.kind == "float":
        yield "refuses a minifloat"
    if site.weight.grid.zero_point is not None:
        yield "refuses weights with a zero point"
    if is_padded and site.input_grids[0] is not None and site.input_grids[0].kind == "binary":
        yield "has no code for the zeros that pad these binary activations"


def on_average(site: Site) -> Iterator[str]:
    following = None if site.next is None else site.next.output_grid
    if following is None or following.shift is None or _square_kernel(site) is None:
        yield "leaves an average pool in software, unless that is square, unpadded and has a `Trunc` as its output"
