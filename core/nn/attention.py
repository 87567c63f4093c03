"""The quantized attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core._options import strict_options
from core.errors import ConfigError
from core.nn.composite import CompositeLayer, QuantProjection, own_copy
from core.nn.layer import Quant
from core.nn.linear import QuantLinear
from core.nn.matmul import QuantMatMul
from core.nn.weighted import INT8
from core.quant import Quantizer


@strict_options
class QuantMultiheadAttention(CompositeLayer, nn.MultiheadAttention):
    """`nn.MultiheadAttention`, as the linear layers `q_proj`, `k_proj`, `v_proj` and `out_proj`, and two products.

    Args:
        weight_quant, bias_quant, input_quant: Each linear layer gets a quantizer of its own from them.
        attention_quant: The same for both factors of `scores` (queries by keys) and `mix` (weights by values).
        output_quant: Quantizes the result.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        attention_quant: Quant = None,
        output_quant: Quant = None,
    ) -> None:
        options = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first
        super().__init__(embed_dim, num_heads, *options, device, dtype)
        self.compose()
        self._fill(weight_quant=weight_quant, bias_quant=bias_quant, input_quant=input_quant)
        self.out_proj.output_quant = output_quant  # type: ignore[assignment]
        for product in (self.scores, self.mix):
            product.input_quant, product.other_quant = own_copy(attention_quant), own_copy(attention_quant)  # type: ignore[assignment]
            product.to(self.out_proj.weight.device)

    def compose(self) -> None:
        for index, name in enumerate("qkv"):
            rows = slice(index * self.embed_dim, (index + 1) * self.embed_dim)
            weight = (f"{name}_proj_weight", None) if self.in_proj_weight is None else ("in_proj_weight", rows)
            self.add_module(f"{name}_proj", QuantProjection(self, weight, ("in_proj_bias", rows)))
        self.scores, self.mix = (QuantMatMul().train(self.training) for _ in range(2))
        out_proj = QuantLinear(self.embed_dim, self.embed_dim, device="meta", weight_quant=None).train(self.training)
        out_proj.weight, out_proj.bias = self.out_proj.weight, self.out_proj.bias
        self.out_proj = out_proj  # type: ignore[assignment]
        self._qkv_same_embed_dim = False  # or else torch's encoder hands the float weights to a fused kernel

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
        self._lend()
        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise ConfigError(f"its inputs have the shapes {shapes}.", "Give all 3 dimensions, or all 2.", self)
        if is_causal and attn_mask is None:
            raise ConfigError("`is_causal` is only a hint about `attn_mask`.", "Pass that mask too.", self)
        is_batched, projections = query.dim() == 3, map(self.get_submodule, ("q_proj", "k_proj", "v_proj"))
        q, k, v = (self._batch_first(layer(x)) for layer, x in zip(projections, (query, key, value), strict=True))
        q, k, v = map(self._by_head, (q, self._extended(k, self.bias_k), self._extended(v, self.bias_v)))
        mask, weights = self._mask(attn_mask, key_padding_mask, q), None
        if need_weights or any(isinstance(x, Quantizer) for each in (self.scores, self.mix) for x in each.children()):
            scores = _product(self.scores, q * self.head_dim**-0.5, k.mT)
            weights = attention_weights(
                scores if mask is None else scores + mask, mask is not None and not need_weights
            )
            weights = F.dropout(weights, self.dropout, self.training)
            mixed = _product(self.mix, weights, v)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
        mixed = mixed.transpose(1, 2).flatten(2)
        output = self.out_proj(mixed[0] if not is_batched else mixed if self.batch_first else mixed.transpose(0, 1))
        if weights is None or not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def _batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Keys or values, with the tokens of `add_bias_kv` and `add_zero_attn`."""
        x = x if bias is None else torch.cat([x, bias.expand(x.shape[0], 1, -1)], 1)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, like: Tensor) -> Tensor | None:
        """What is added to the scores."""
        masks = []
        if attn_mask is not None:
            masks.append(torch.unflatten(attn_mask, 0, (-1, self.num_heads)) if attn_mask.dim() == 3 else attn_mask)
        if key_padding_mask is not None:
            masks.append(key_padding_mask[..., None, None, :])
        if not all(mask.dtype == torch.bool or mask.is_floating_point() for mask in masks):
            raise ConfigError("a mask holds integers.", "Pass `.bool()`, with True for what is hidden.", self)
        masks = [(torch.where(x, -math.inf, 0.0) if x.dtype == torch.bool else x).to(like.dtype) for x in masks]
        if not masks:
            return None
        total, added = (
            masks[0] if len(masks) == 1 else masks[0] + masks[1],
            (self.bias_k is not None) + self.add_zero_attn,
        )
        return F.pad(total, (0, added)) if added else total


def attention_weights(scores: Tensor, zeroes_blind: bool) -> Tensor:
    """With `zeroes_blind`, a query that may see nothing gives zeros, as in torch without `need_weights`."""
    if not zeroes_blind:
        return scores.softmax(-1)
    is_blind = scores.amax(-1, keepdim=True) == -math.inf
    return scores.masked_fill(is_blind, 0.0).softmax(-1).masked_fill(is_blind, 0.0)


def _product(layer: QuantMatMul, a: Tensor, b: Tensor) -> Any:
    """Without quantizers it is torch's product, for which a target needs no handler."""
    return a @ b if next(layer.children(), None) is None else layer(a, b)
