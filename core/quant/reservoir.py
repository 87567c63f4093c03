"""A bounded summary of a stream of values."""

import torch
from torch import Tensor

from core.kernels import extremes

_CAPACITY = 1 << 19
_MIN_PER_ROW = 1 << 12
_TAIL_SHARE = 64  # each tail holds this fraction of a row's capacity
_BUNDLE = 16


class Reservoir:
    """Keeps every value while they fit. After that it keeps each row's two tails whole, and a sample of the rest.

    The tails decide a range, and a uniform sample holds too few of them.
    """

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._tails: tuple[Tensor, Tensor] | None = None
        self._seen = 0
        self._kept = 0
        self._rate = 1.0
        self._generator = torch.Generator("cpu").manual_seed(0)

    def __bool__(self) -> bool:
        return self._seen > 0

    def add(self, rows: Tensor) -> None:
        capacity = max(_CAPACITY // len(rows), _MIN_PER_ROW)
        self._seen += rows.shape[1]
        if self._seen > capacity:
            earlier = (self._parts,) * 2 if self._tails is None else [[tail] for tail in self._tails]
            size = capacity // _TAIL_SHARE
            low, high = (
                torch.cat([*parts, _thinned(rows, size, largest)], 1).topk(size, largest=largest, sorted=False).values
                for parts, largest in zip(earlier, (False, True), strict=True)
            )
            self._tails = low, high
        while self._seen * self._rate > capacity:
            self._halve()
        if self._rate == 1:
            self._parts.append(rows.clone())
        else:
            count = max(round(self._seen * self._rate) - self._kept, 0)
            self._parts.append(rows[:, torch.randint(rows.shape[1], (count,), generator=self._generator, device="cpu")])
        self._kept += self._parts[-1].shape[1]

    def summary(self) -> tuple[Tensor, Tensor | None]:
        """Values, and how many of the stream's each stands for. None means one each."""
        sample = torch.cat(self._parts, 1)
        if self._tails is None:
            return sample, None
        low, high = self._tails
        floor, ceiling = low.amax(1, keepdim=True), high.amin(1, keepdim=True)
        in_tails = torch.cat([low < floor, high > ceiling], 1).to(sample.dtype)
        in_body = ((sample >= floor) & (sample <= ceiling)).to(sample.dtype)
        each = (self._seen - in_tails.sum(1, keepdim=True)) / in_body.sum(1, keepdim=True).clamp(min=1)
        return torch.cat([low, high, sample], 1), torch.cat([in_tails, in_body * each], 1)

    def _halve(self) -> None:
        self._rate /= 2
        if self._parts:
            chosen = torch.randperm(self._kept, generator=self._generator, device="cpu")[: self._kept // 2]
            self._parts = [torch.cat(self._parts, 1)[:, chosen]]
            self._kept = len(chosen)


def subsampled(rows: Tensor, limit: int) -> tuple[Tensor, Tensor | None]:
    """Of rows longer than `limit`: the extremes and evenly spaced values, and how many each stands for."""
    if rows.shape[1] <= limit:
        return rows, None
    stride = rows.shape[1] // limit * 2 + 1
    sample = torch.cat([torch.stack(extremes(rows), 1), rows[:, ::stride]], 1)
    counts = torch.full_like(sample, stride)
    counts[:, :2] = 1
    return sample, counts


def _thinned(rows: Tensor, count: int, largest: bool) -> Tensor:
    """Fewer values, among which are each row's `count` most extreme: those of the bundles with the most extreme."""
    length = rows.shape[1] // _BUNDLE
    if length <= 2 * count:
        return rows
    bundles = rows[:, : length * _BUNDLE].unflatten(1, (_BUNDLE, length))
    best = (bundles.amax(1) if largest else bundles.amin(1)).topk(count, largest=largest, sorted=False).indices
    return torch.cat([bundles.take_along_dim(best[:, None], 2).flatten(1), rows[:, length * _BUNDLE :]], 1)
