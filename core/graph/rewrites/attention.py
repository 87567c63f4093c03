"""Opens torch's attention layer, which does all its products in one call, so that they can be quantized."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.graph.inputs import unwrap
from core.graph.isolation import copy_of
from core.nn.attention import attention_weights


def with_open_attention(model: nn.Module) -> nn.Module:
    """`model` itself, or a copy of it whose attention layers are written out."""
    if not any(map(_can_open, unwrap(model).modules())):
        return model
    model = copy_of(model)
    for layer in filter(_can_open, model.modules()):
        layer.__class__ = OpenAttention
    return model


def _can_open(layer: nn.Module) -> bool:
    if type(layer) is not nn.MultiheadAttention:
        return False
    return layer.in_proj_weight is not None and layer.bias_k is None and not layer.add_zero_attn


class OpenAttention(nn.MultiheadAttention):
    """Each distinct input goes through the whole of `in_proj_weight`, which so stays one parameter.

    Checkpoints name the layers that `quantize` makes of these calls, so QuantMultiheadAttention cannot take its place.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_batched, inputs = query.dim() == 3, (query, key, value)
        distinct = {id(x): x for x in inputs}
        weights_in = self.in_proj_weight, self.in_proj_bias
        projected = {at: self._by_head(F.linear(x, *weights_in)) for at, x in distinct.items()}
        q, k, v = (projected[id(x)][part] for part, x in enumerate(inputs))
        scores = q @ k.mT / math.sqrt(self.head_dim)
        if attn_mask is not None:
            by_head = attn_mask.unflatten(0, (-1, self.num_heads)) if attn_mask.dim() == 3 else attn_mask
            scores = _masked(scores, by_head)
        if key_padding_mask is not None:
            scores = _masked(scores, key_padding_mask[..., None, None, :])
        weights = attention_weights(
            scores, not need_weights and (attn_mask is not None or key_padding_mask is not None)
        )
        weights = F.dropout(weights, self.dropout, self.training)
        mixed = (weights @ v).transpose(-3, -2).flatten(-2)
        output = self.out_proj(mixed.transpose(0, 1) if is_batched and not self.batch_first else mixed)
        return output, (weights.mean(-3) if average_attn_weights else weights) if need_weights else None

    def _by_head(self, x: Tensor) -> Tensor:
        """The queries, keys and values, as (3, batch, heads, tokens, features)."""
        x = x.transpose(0, 1) if x.dim() == 3 and not self.batch_first else x
        return torch.unflatten(x, -1, (3, self.num_heads, self.head_dim)).movedim(-3, 0).transpose(-3, -2)


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores.add(mask)
