"""Settles what torch leaves open: the order in which `topk` takes equal values."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from core.graph.sites.site import Site
from core.tensor.quant_tensor import exact
from core.tensor.rules import torch_functions

_TOPK = torch_functions("topk")


def lowest_index_first(sites: Iterable[Site]) -> contextlib.AbstractContextManager[Any]:
    """Has `topk` break ties as ONNX and hardware do, if a site calls it."""
    return _StableTopK() if any(site.function in _TOPK for site in sites) else contextlib.nullcontext()


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return type(result)(_top(*args, **(kwargs or {}))) if func in _TOPK else result


def _top(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return [part.narrow(dim, 0, k) for part in exact(input).sort(dim=dim, descending=largest, stable=True)]
