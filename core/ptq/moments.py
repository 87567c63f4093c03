"""What a layer's output error depends on: sums over the patches that it multiplies with its weights."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from core._torch import Conv, comes_from, conv_forward, conv_pads
from core.kernels import wide_dtype
from core.nn.weighted import WeightedLayer

# Beyond these many patches, more change the result little. An even sample of them is taken.
_MIN_PATCHES = 1 << 14
_PATCHES_PER_INPUT = 10
_HELD_PATCHES = 1 << 10
# Where samples are rich in patches, no more than these many are run, or so many that one patch in `_SPARSE` is taken.
_ENOUGH_SAMPLES, _SPARSE = 128, 4
_CHUNK = 1 << 21  # the most values gathered at once
_BAND = 384


class Moments:
    """Means over patches, for each group. `x` is a quantized patch, and `miss` the weights times its error.

    Args:
        layer: It holds the float model's weights.
        samples: How many there are to fit to.
        held: How many are held out.
        second: Whether to keep `gram` and `cross`.
        effort: A factor on the number of patches.

    Attributes:
        samples: How many were added. The caller counts them.
        repeats: How many of the `count` patches come from variations. The caller counts those too.
        mean: Of x, as (groups, inputs).
        mean_miss: Of miss, as (groups, outputs).
        gram: Of x x', as (groups, inputs, inputs).
        cross: Of miss x', as (groups, outputs, inputs).
        held_out: Some x and miss of the held-out samples, as (groups, patches, ...), if there are any.
    """

    def __init__(self, layer: WeightedLayer, samples: int, held: int, second: bool, effort: float) -> None:
        self._layer, self._second, self._to_fit, self._to_hold = layer, second, samples, held
        self.weight = by_group(layer, layer.weight.detach().to(wide_dtype(layer.weight.dtype), copy=True))
        groups, outputs, inputs = self.weight.shape
        self._patches = round(max(_MIN_PATCHES, _PATCHES_PER_INPUT * inputs) * effort)
        self._generator = torch.Generator("cpu").manual_seed(0)
        self.count = self.samples = self.repeats = 0
        self.mean, self.mean_miss = self.weight.new_zeros(groups, inputs), self.weight.new_zeros(groups, outputs)
        self.gram = self.weight.new_zeros(groups, inputs * second, inputs * second)
        self.cross = self.weight.new_zeros(groups, outputs, inputs * second)
        self._origin: Tensor | None = None  # sums about a first mean keep their digits
        self._held: list[tuple[Tensor, Tensor]] = []
        self.held_out: tuple[Tensor, Tensor] | None = None

    @property
    def has_enough(self) -> bool:
        return self.samples >= self._to_fit

    @property
    def is_finite(self) -> bool:
        return all(bool(x.isfinite().all()) for x in (self.mean, self.mean_miss, self.gram, *(self.held_out or ())))

    def add(self, x: Tensor, wanted: Tensor, samples: int) -> None:
        """`wanted` is the input that the layer should act as if it had."""
        if not self.count and self._second:
            per_sample = max(x.numel() // (samples * self._layer.weight_layout.inputs), 1)
            self._to_fit = min(self._to_fit, max(_ENOUGH_SAMPLES, _SPARSE * self._patches // per_sample))
        for patches, miss in self._taken(x, wanted, math.ceil(self._patches * samples / self._to_fit)):
            self._origin = patches.mean(1) if self._origin is None else self._origin
            patches -= self._origin[:, None]
            self.count += patches.shape[1]
            self.mean += patches.sum(1)
            self.mean_miss += miss.sum(1)
            if self._second:
                self.cross.baddbmm_(miss.mT, patches)
                for start in range(0, patches.shape[2], _BAND):  # the upper half
                    band = slice(start, start + _BAND)
                    self.gram[:, band, start:].baddbmm_(patches[..., band].mT, patches[..., start:])

    def hold(self, x: Tensor, wanted: Tensor, samples: int) -> None:
        """As `add`, for held-out samples."""
        self._held += self._taken(x, wanted, math.ceil(_HELD_PATCHES * samples / self._to_hold))

    def _taken(self, x: Tensor, wanted: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        x, (groups, _, inputs) = x.to(self.weight.dtype), self.weight.shape
        (table, corners, offsets), (error_table, _, _) = (_table(self._layer, each) for each in (x, wanted - x))
        chosen = torch.randperm(len(corners), generator=self._generator, device="cpu")[:count].sort().values
        for part in chosen.split(max(_CHUNK // (groups * inputs), _BAND)) if len(chosen) else ():
            rows = (corners[part, None] + offsets).flatten().to(x.device)
            taken = (each.index_select(0, rows) for each in (table, error_table.to(x.dtype)))
            patches, errors = (y.view(len(part), len(offsets), groups, -1).movedim(2, 0).flatten(2) for y in taken)
            yield patches, errors @ self.weight.mT

    def finish(self, centred: bool) -> None:
        """With `centred`, the second moments are about the means, whose error a bias will take."""
        assert self._origin is not None
        shift, self.mean_miss = self.mean / self.count, self.mean_miss / self.count
        self.mean = shift + self._origin
        if self._second:
            self.gram = self.gram.triu_().add_(self.gram.triu(1).mT).div_(self.count)
            self.cross /= self.count
            for vector, sign in [(shift, -1)] if centred else [(shift, -1), (self.mean, 1)]:
                self.gram.baddbmm_(vector[..., None], vector[:, None], alpha=sign)
                self.cross.baddbmm_(self.mean_miss[..., None], vector[:, None], alpha=sign)
        if self._held:
            patches, miss = (torch.cat(parts, 1) for parts in zip(*self._held, strict=True))
            self._held.clear()
            if centred:
                self.mean_miss *= share_that_holds(self.mean_miss, miss.mean(1))
                patches, miss = patches - self.mean[:, None], miss - self.mean_miss[:, None]
            self.held_out = patches, miss

    def mean_error(self, quantized: Tensor) -> Tensor:
        """What each output lacks on average, with these weights."""
        change = self.weight - by_group(self._layer, quantized)
        return (self.mean_miss + (change @ self.mean[..., None])[..., 0]).flatten()


def share_that_holds(predicted: Tensor, found: Tensor) -> Tensor:
    """The factor from 0 to 1 with which a prediction best fits what was found on held-out data."""
    return ((predicted * found).sum() / predicted.square().sum()).nan_to_num(0.0).clamp(0, 1)


def explains(layer: WeightedLayer, x: Tensor) -> bool:
    """Whether `input_rows` times the weight gives the layer's results. In any order, they have the same norm."""
    if comes_from(layer.apply_weight, "core"):
        return True
    weight = layer.weight.to(x.dtype)
    no_bias = None if layer.bias is None else torch.zeros_like(layer.bias, dtype=x.dtype)
    size = layer.apply_weight(x, layer.weight_by_output(weight), no_bias).norm()
    if isinstance(layer, Conv):  # its rows are the patches of torch's own convolution
        return layer.transposed or bool(conv_forward(layer)(x, weight, None).norm().isclose(size, 1e-3))
    grouped, rows = by_group(layer, weight), layer.input_rows(x)
    if rows.shape[1:] != (len(grouped) * grouped.shape[2],):
        return False
    products = rows.reshape(len(rows), len(grouped), -1).transpose(0, 1) @ grouped.mT
    return bool(products.norm().isclose(size, 1e-3))


def by_group(layer: WeightedLayer, like_weight: Tensor) -> Tensor:
    """A tensor that broadcasts against the weight, as (groups, outputs, inputs). The channel is the fastest index."""
    by_output = layer.weight_by_output(like_weight.expand(layer.weight.shape))
    groups = layer.weight_layout.groups
    return by_output.movedim(1, -1).reshape(groups, len(by_output) // groups, -1)


def as_weight(layer: WeightedLayer, grouped: Tensor) -> Tensor:
    """Undoes `by_group`."""
    outputs, channels, *kernel = layer.weight_by_output(layer.weight).shape
    return layer.weight_as_stored(grouped.reshape(outputs, *kernel, channels).movedim(-1, 1))


def _table(layer: WeightedLayer, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The padded input with a row of channels for each place, the first row of each patch, and its others' offsets."""
    if not isinstance(layer, Conv):
        table = layer.input_rows(x)
        return table, torch.arange(len(table), device="cpu"), torch.zeros(1, dtype=torch.long, device="cpu")
    x = x if x.dim() == layer.weight.dim() else x[None]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = (_spread(layer, x) if layer.transposed else F.pad(x, conv_pads(layer), mode)).movedim(1, -1)
    rows, rank = torch.arange(x.shape[:-1].numel(), device="cpu").view(x.shape[:-1]), x.dim() - 2
    for dim, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        rows = rows.unfold(1 + dim, dilation * (size - 1) + 1, 1 if layer.transposed else stride)[..., ::dilation]
    corners = rows.flatten(rank + 1)[..., 0].flatten()
    offsets = rows[(0,) * (rank + 1)].flatten() if len(corners) else corners
    return x.reshape(-1, x.shape[-1]).contiguous(), corners, offsets.flip(0) if layer.transposed else offsets


def _spread(layer: Any, x: Tensor) -> Tensor:
    """The input on which a convolution with the mirrored kernel computes what the transposed one does."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], layer.stride, strict=True)]
    spread, pads = x.new_zeros(*x.shape[:2], *sizes), list[int]()
    spread[tuple(slice(None, None, stride) for stride in (1, 1, *layer.stride))] = x
    geometry = layer.kernel_size, layer.dilation, layer.padding, layer.output_padding
    for size, gap, cut, extra in zip(*geometry, strict=True):
        pads = [gap * (size - 1) - cut, gap * (size - 1) - cut + extra, *pads]
    return F.pad(spread, pads)
