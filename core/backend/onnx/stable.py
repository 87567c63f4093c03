"""Writes the operators that torch's exporter translates into something else than torch computes.

Its forms overflow for large inputs, or give NaN where torch gives 0. Those here agree with torch on all inputs.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from core.tensor.rules import torch_functions


def _logsigmoid(input: Tensor) -> Tensor:
    return input.clamp(max=0) - F.softplus(-input.abs())


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    gap = torch.where(input == other, 0.0, (input - other).abs())  # both may be infinite
    return torch.maximum(input, other) + F.softplus(-gap)


def _logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return _logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """A scan that doubles its reach at each step."""
    size, reach = input.size(dim), 1
    while reach < size:
        later = _logaddexp(input.narrow(dim, reach, size - reach), input.narrow(dim, 0, size - reach))
        input, reach = torch.cat([input.narrow(dim, 0, reach), later], dim), 2 * reach
    return input


def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, reduction: str = "mean", pos_weight: Any = None, **older: Any
) -> Tensor:
    if any(each is not None for each in older.values()):  # `size_average` and `reduce`, which torch deprecates
        return F.binary_cross_entropy_with_logits(input, target, weight, pos_weight=pos_weight, **older)
    positive = target if pos_weight is None else target * pos_weight
    loss = -(positive * _logsigmoid(input) + (1 - target) * _logsigmoid(-input)) * (1 if weight is None else weight)
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """A query that may see no key gives zeros."""
    if query.dim() == 3 and not kwargs.get("enable_gqa"):  # the exporter needs a dimension for the heads
        return _attention(query[None], key[None], value[None], attn_mask, *args, **kwargs)[0]
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    is_blind = attn_mask.amax(-1, keepdim=True) == -math.inf
    mixed = F.scaled_dot_product_attention(query, key, value, attn_mask.masked_fill(is_blind, 0.0), *args, **kwargs)
    return mixed.masked_fill(is_blind, 0.0)


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "logsigmoid": _logsigmoid,
    "logaddexp": _logaddexp,
    "logaddexp2": _logaddexp2,
    "logcumsumexp": _logcumsumexp,
    "scaled_dot_product_attention": _attention,
}
_FORMS = {function: form for name, form in _BY_NAME.items() for function in torch_functions(name)}


class StableForms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMS.get(func, func)(*args, **(kwargs or {}))
