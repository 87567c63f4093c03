"""What FINN refuses, leaves in software or computes wrongly when it converts a QONNX file.

The file is right as QONNX, so these are warnings.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from core import Grid, QuantTensor
from core.backend import BaseHandler, Site, torch_functions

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


def on_activation(site: Site, grid: Grid) -> Iterator[str]:
    before = site.producers[0]
    if grid.kind == "binary":
        if before is not None and isinstance(before.layer, nn.BatchNorm1d | nn.BatchNorm2d):
            yield "fails on the thresholds of a binary activation whose batch norm has a gain near zero"
    elif grid.shift is not None:
        if before is None or not isinstance(before.layer, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
            yield "leaves a Trunc in software, unless that follows an average pool"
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
    if site.weight.grid.zero_point is not None:
        yield "refuses weights with a zero point"
    if is_padded and site.input_grids[0] is not None and site.input_grids[0].kind == "binary":
        yield "has no code for the zeros that pad these binary activations"


def on_average(site: Site, window: dict[str, list[int]] | None) -> Iterator[str]:
    following = None if site.next is None else site.next.output_grid
    is_square = window is not None and all(len(set(window[name])) == 1 for name in ("kernel_shape", "strides"))
    if following is None or following.shift is None or window is None or not is_square or any(window["pads"]):
        yield "leaves an average pool in software, unless that is square, unpadded and has a `Trunc` as its output"
