"""Neighbouring weights, whose products some processors add in too few bits."""

import torch.nn.functional as F
from torch import Tensor

# Two codes add up to at most 1 more than their unrounded steps, and so to the limit if those stay just below it.
MARGIN = 0.01


def pair_sums(by_output: Tensor) -> Tensor:
    """The size of each pair's sum, as (outputs, pairs), in the order (kernel, input channel)."""
    rows = by_output.movedim(1, -1) if by_output.dim() > 1 else by_output[:, None]
    if rows.shape[-1] % 2:
        rows = rows.flatten(1)
        rows = F.pad(rows, (0, rows.shape[1] % 2))
    return (rows[..., ::2] + rows[..., 1::2]).abs().flatten(1)
