"""A bounded sample of a stream of values."""

import torch
from torch import Tensor

_CAPACITY = 1 << 19
_MIN_PER_ROW = 1 << 12


class Reservoir:
    """Keeps every value while they fit, then a seeded, uniform sample, and always each row's extremes."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._extremes: Tensor | None = None
        self._seen = 0
        self._kept = 0
        self._rate = 1.0
        self._generator = torch.Generator().manual_seed(0)

    def __bool__(self) -> bool:
        return self._seen > 0

    def add(self, rows: Tensor) -> None:
        ends = torch.stack([rows.amin(1), rows.amax(1)], 1)
        if self._extremes is not None:
            ends = torch.cat([self._extremes, ends], 1)
        self._extremes = torch.stack([ends.amin(1), ends.amax(1)], 1)
        self._seen += rows.shape[1]
        while self._seen * self._rate > max(_CAPACITY // len(rows), _MIN_PER_ROW):
            self._halve()
        if self._rate == 1:
            self._parts.append(rows.clone())
        else:
            count = max(round(self._seen * self._rate) - self._kept, 0)
            self._parts.append(rows[:, torch.randint(rows.shape[1], (count,), generator=self._generator)])
        self._kept += self._parts[-1].shape[1]

    def rows(self) -> Tensor:
        assert self._extremes is not None
        return torch.cat(self._parts if self._rate == 1 else [*self._parts, self._extremes], 1)

    def _halve(self) -> None:
        self._rate /= 2
        if self._parts:
            chosen = torch.randperm(self._kept, generator=self._generator)[: self._kept // 2]
            self._parts = [torch.cat(self._parts, 1)[:, chosen]]
            self._kept = len(chosen)
