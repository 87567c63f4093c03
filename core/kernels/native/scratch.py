"""Memory for the tensors that only backward keeps: residuals and quantized weights.

The C library hands a step's memory back to the system, and the next step takes a page fault for each 4 KiB of it. For
these tensors that costs several times what filling them does, so a bounded amount is kept from step to step.
"""

import collections
import contextlib
import weakref

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 17  # bytes
_MOST_KEPT = 1 << 26

# No lock: a deque's `append` and `pop` are atomic, and a block can come back in the middle of any call.
_free: collections.deque[np.ndarray] = collections.deque()


def empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For a dense `x`."""
    size = x.numel() * dtype.itemsize
    if not _SMALLEST <= size <= _MOST_KEPT:
        return torch.empty_like(x, dtype=dtype)
    block = _taken(size)
    lease = block[:]
    weakref.finalize(lease, _give_back, block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    return x.new_empty(0, dtype=dtype).set_(storage, 0, x.shape, x.stride())


def _taken(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        for _ in range(len(_free)):
            block = _free.pop()
            if block.size == size:
                return block
            _free.appendleft(block)
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # torch aligns it for its kernels


def _give_back(block: np.ndarray) -> None:
    _free.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, list(_free))) > _MOST_KEPT:
            _free.popleft()
