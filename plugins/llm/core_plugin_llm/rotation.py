"""Rotates each attention head's values. It spreads large weights over a group, and folds into two layers."""

from typing import Any

import torch
from torch import Tensor

from core_plugin_llm.architectures import head_size, is_gpt2


def rotate_values(model: Any) -> None:
    """Attention mixes tokens and not features, so the output layer can undo it."""
    size = head_size(model.config)
    rotation = _hadamard(size)
    for block in model.base_model.h if is_gpt2(model) else model.base_model.layers:
        if is_gpt2(model):
            source, sink, rows = block.attn.c_attn, block.attn.c_proj, slice(2 * model.config.hidden_size, None)
        else:
            source, sink, rows = block.self_attn.v_proj, block.self_attn.o_proj, slice(None)
        for x in (source.weight[rows].T, sink.weight, *([] if source.bias is None else [source.bias[rows]])):
            x.copy_((x.unflatten(-1, (-1, size)) @ rotation.to(x)).flatten(-2))


def _hadamard(size: int) -> Tensor:
    """Blocks of the largest power of two that divides `size`."""
    block = torch.ones(1, 1)
    while size % (2 * len(block)) == 0:
        block = torch.kron(block, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return torch.kron(torch.eye(size // len(block)), block / len(block) ** 0.5)
