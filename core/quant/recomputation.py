"""Gradient checkpointing runs a call again during backward. While a scale moves, that run must get the first one's."""

import collections

import torch
from torch import Tensor

_KEPT = 16  # calls of one quantizer before a backward pass


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


class RecentFits:
    """Tells calls apart by their input's norm. The nearest counts, since some kernels do not repeat to the bit."""

    def __init__(self) -> None:
        self._calls: collections.deque[Tensor] = collections.deque(maxlen=_KEPT)

    def add(self, x: Tensor, fit: tuple[Tensor, Tensor]) -> None:
        self._calls.appendleft(torch.stack([*fit, _mark(x).expand_as(fit[0])]))

    def fit_for(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        calls = [call for call in self._calls if call.device == x.device]
        if not calls:
            return None
        table = torch.stack(calls)
        scale, zero_point, _ = table[(table[:, 2, 0] - _mark(x)).abs().argmin(0, keepdim=True)][0]
        return scale, zero_point


def _mark(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x.detach(), 1)
    return norm.float().nan_to_num()
