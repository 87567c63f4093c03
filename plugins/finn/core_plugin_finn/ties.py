"""Settles what torch leaves open: the order in which `topk` takes equal values."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from core import QuantTensor
from core.backend import torch_functions

TOPK = torch_functions("topk")


class LowestIndexFirst(TorchFunctionMode):
    """Has `topk` break ties as the file does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return type(result)(_top(*args, **(kwargs or {}))) if func in TOPK else result


def _top(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    values = input.value if isinstance(input, QuantTensor) else input
    return [part.narrow(dim, 0, k) for part in values.sort(dim=dim, descending=largest, stable=True)]
