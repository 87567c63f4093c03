"""Writes the operators that torch's exporter translates into something else than torch computes.

Its forms overflow for large inputs, or give NaN where torch gives 0. Those here agree with torch on all inputs. GELU
and attention are also in the order that runtimes recognize, and fuse.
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


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return input * (torch.erf(input / math.sqrt(2)) + 1.0) * 0.5
    return input * 0.5 * (torch.tanh((input + input**3.0 * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gives zeros."""
    if enable_gqa and query.shape[-3] != key.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        return _weights(scores, dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    is_blind = attn_mask.amax(-1, keepdim=True) == -math.inf
    return _weights(scores + attn_mask.masked_fill(is_blind, 0.0), dropout_p) @ value * torch.where(is_blind, 0.0, 1.0)


def _weights(scores: Tensor, dropout: float) -> Tensor:
    return F.dropout(scores.softmax(-1), dropout) if dropout else scores.softmax(-1)


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "gelu": _gelu,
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
