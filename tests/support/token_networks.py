"""Small transformers with outlier channels, as trained ones have."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32


class Layer(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.norm_first, self.norms = norm_first, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        for norm, readers in zip(self.norms, ((self.q, self.k, self.v), (self.up,)), strict=True):
            norm.weight.data[:2] *= 30
            for reader in readers if norm_first else (self.q, self.k, self.v, self.up):
                reader.weight.data[:, :2] /= 30

    def attend(self, x):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x):
        for norm, part in zip(self.norms, (self.attend, lambda y: self.down(F.gelu(self.up(y)))), strict=True):
            x = x + part(norm(x)) if self.norm_first else (y := norm(x)) * self.damping(y) + part(y)
        return x

    def damping(self, y):
        """The sum reads the norm too, as in BERT, so no factor can fold into it."""
        return torch.cat([y.new_full((2,), 1 / 30), y.new_ones(WIDTH - 2)])


class Transformer(nn.Module):
    """With `branches`, it cannot be traced."""

    def __init__(self, norm_first=True, branches=False, depth=2):
        super().__init__()
        self.branches, self.layers = branches, nn.ModuleList(Layer(norm_first) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 8)
        self.eval()

    def forward(self, x):
        if self.branches and x.abs().max() > 1e9:
            return x
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def sentences(count, length=12):
    """Their features are correlated, as GPTQ needs."""
    mixing = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0)) / 3
    return torch.randn(count, length, 8) @ mixing + 0.2 * torch.randn(count, length, WIDTH)
