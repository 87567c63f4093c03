"""Finds a quantizer's thresholds by running the model's own arithmetic, never by algebra on its parameters."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core_plugin_finn.datatypes import IntType
from core_plugin_finn.layout import spatial
from core_plugin_finn.placeholders import annotate, multi_threshold

Levels = Callable[[Tensor], Tensor]  # from a table of a wire's values to the integers that they become

# FINN replaces wider thresholding with a multiplication, which rounds in its own way.
MAX_BITS = 8
# Up to this many float thresholds, about 2,000 LUTs, a flattened input keeps them: FINN can then take it in one cycle.
MANY_THRESHOLDS = 4096
# Marks a signed 2-bit tensor that holds only -1 and +1, until `UseBipolar` has chosen its type.
SIGN = "SIGN"
# By rank. qonnx before 1.0 refuses any name but an image's.
LAYOUTS = {2: None, 3: None, 4: "NCHW"}

_FLOAT_MAX = torch.finfo(torch.float32).max
_PROBES, _AT_ONCE = 1 << 20, 1 << 16


class Thresholding(nn.Module):
    """A MultiThreshold node. It has a threshold for each step of its type, since FINN's RTL layer counts on that."""

    def __init__(self, thresholds: Tensor, datatype: IntType, binary: bool, whole: bool = True) -> None:
        super().__init__()
        self.thresholds = nn.Buffer(thresholds)
        self.datatype = datatype
        self.binary = binary
        self.own_type = IntType.covering(float(thresholds.min()), float(thresholds.max())) if whole else None

    def forward(self, x: Tensor) -> Tensor:
        x = x if len(self.thresholds) == 1 else spatial(x)
        # AMD's release builds a layer from thresholds on integers only if they have an integer type too.
        rows = self.thresholds if self.own_type is None else annotate(self.thresholds, finn_datatype=self.own_type.name)
        options = {"out_dtype": self.datatype.name, "out_bias": float(self.datatype.low)}
        y = multi_threshold(x, rows, data_layout=LAYOUTS[x.dim()], **options)
        return annotate(y, finn_datatype=SIGN) if self.binary else y


def find_thresholds(levels: Levels, ends: Tensor, whole: bool, datatype: IntType, probed: bool) -> Tensor:
    """For each channel and each step of `datatype`, the least value at which `levels` reaches it.

    `levels` must not fall between the two rows of `ends`. Whole thresholds lie within one of those ends.
    Others are searched among all float32 numbers. Unless `probed`, `levels` is known to be monotonic.
    """
    value = Tensor.float if whole else _float_at
    first, last = ends.long() if whole else _rank_of(ends.float())
    wanted = torch.arange(datatype.low + 1, datatype.high + 1).unsqueeze(1)
    low, high = first.repeat(len(wanted), 1), last.repeat(len(wanted), 1) + 1
    while (undecided := low < high).any():
        middle = torch.minimum((low + high) >> 1, last)
        reached = levels(value(middle)) >= wanted
        high = torch.where(undecided & reached, middle, high)
        low = torch.where(undecided & ~reached, middle + 1, low)
    found = value(low)
    if whole:  # FINN takes thresholds of -1 and 0 alone for a bipolar type, and fails
        found = torch.where((low == first) & (first == -1), -2.0, found)
    else:
        found = torch.where(low == first, -_FLOAT_MAX, torch.where(low > last, _FLOAT_MAX, found))
    thresholds = found.T.contiguous()
    if not probed:
        return thresholds
    for table in probes(ends) if whole else map(value, probes(torch.stack([first, last]))):
        counted = torch.searchsorted(thresholds, table.T.contiguous().float(), right=True).T
        if (counted + datatype.low != levels(table.float())).any():
            raise not_monotone()
    return thresholds


def probes(ends: Tensor) -> Iterator[Tensor]:
    """Tables of the integers between two rows: all of them, or an even spread if they are too many."""
    low, high = ends.double()
    count = min(int((high - low).max()) + 1, max(_PROBES // len(low), 64))
    shares = torch.linspace(0, 1, max(count, 2), dtype=torch.float64).unsqueeze(1)
    return (torch.lerp(low, high, part).round().long() for part in shares.split(max(_AT_ONCE // len(low), 2)))


def not_monotone() -> UnsupportedError:
    return UnsupportedError(
        "its function both falls and rises, and thresholds can only count upward.",
        "Use a monotone activation. A function that dips only below zero, as GELU and SiLU do, is one inside "
        "`QuantActivation(function, Int(bits, signed=False))`.",
    )


def _rank_of(x: Tensor) -> Tensor:
    """Numbers the float32 values in order."""
    return x.abs().view(torch.int32).long() * x.sign().long()


def _float_at(rank: Tensor) -> Tensor:
    return rank.abs().int().view(torch.float32) * torch.where(rank < 0, -1.0, 1.0)
