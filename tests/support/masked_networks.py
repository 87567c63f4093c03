"""Seeded random float networks with masks, several inputs, shape arithmetic and ordinary operators."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH, WORDS = 8, 6, 30


def _attend(h, keep, additive):
    allowed = keep[:, None, None, :] & torch.ones(h.size(1), h.size(1), dtype=torch.bool).tril()
    mask = torch.zeros_like(allowed, dtype=h.dtype).masked_fill(~allowed, -torch.inf) if additive else allowed
    heads = h.view(h.size(0), -1, 2, h.size(2) // 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)


def _scores(h):
    return h @ h.transpose(1, 2) / h.shape[-1] ** 0.5


# Each takes (batch, length, width) values, and where the tokens are real.
STEPS = {
    "attention": lambda h, keep: _attend(h, keep, False),
    "additive attention": lambda h, keep: _attend(h, keep, True),
    "filled softmax": lambda h, keep: _scores(h).masked_fill(~keep[:, None], -1e4).softmax(-1) @ h,
    "least softmax": lambda h, keep: (_scores(h) + (~keep[:, None]) * torch.finfo(h.dtype).min).softmax(-1) @ h,
    "masked mean": lambda h, keep: h + (h * keep[..., None]).sum(1, True) / keep.sum(1).clamp(min=1)[:, None, None],
    "masked max": lambda h, keep: h + h.masked_fill(~keep[..., None], -50.0).amax(1, True),
    "where": lambda h, keep: torch.where(keep.unsqueeze(-1), h, -h),
    "positions": lambda h, keep: h + (keep.long().cumsum(1) - 1).remainder(3).unsqueeze(2),
    "last token": lambda h, keep: h + h[torch.arange(h.size(0)), keep.sum(1) - 1].unsqueeze(1),
    "gather": lambda h, keep: h.gather(1, keep.long().cumsum(1).clamp(max=h.size(1) - 1)[..., None].expand_as(h)),
    "any": lambda h, keep: h * keep.all(1)[:, None, None] - h * (~keep).any(1)[:, None, None],
    "fold": lambda h, keep: h.reshape(h.shape[0] * h.shape[1] // 2, -1).flip(1).view(h.shape),
    "shuffle": lambda h, keep: h.view(len(h), -1, 2, h.size(2) // 2).transpose(2, 3).reshape(h.shape),
    "halves": lambda h, keep: torch.cat([h[..., h.size(2) // 2 :], -h[..., : h.size(2) // 2]], -1),
    "shift": lambda h, keep: F.pad(h, (0, 0, 1, 0))[:, :-1] + h.roll(1, 2),
    "by batch": lambda h, keep: h / h.size(0),
    "batch branch": lambda h, keep: h * 2 if len(h) == 7 else h,
    "value branch": lambda h, keep: h if keep.all() else h * keep[..., None],
    "logsigmoid": lambda h, keep: F.logsigmoid(h),
    "logaddexp": lambda h, keep: torch.logaddexp(h, h.flip(-1)),
    "logcumsumexp": lambda h, keep: h.logcumsumexp(1),
    "logsumexp": lambda h, keep: h - h.logsumexp(-1, True),
    "log_softmax": lambda h, keep: h.log_softmax(-1),
    "softplus": lambda h, keep: F.softplus(h, 2),
    "mish": lambda h, keep: F.mish(h),
    "gelu": lambda h, keep: F.gelu(h) + F.gelu(h, approximate="tanh"),
    "silu": lambda h, keep: F.silu(h) + F.hardswish(h),
    "elu": lambda h, keep: F.elu(h) + F.selu(h) + F.celu(h),
    "relu": lambda h, keep: h.relu() + F.leaky_relu(h, 0.1),
    "glu": lambda h, keep: F.glu(torch.cat([h, h.flip(1)], -1)),
    "tanh": lambda h, keep: h.tanh() * h.sigmoid(),
    "layer norm": lambda h, keep: F.layer_norm(h, h.shape[-1:]),
    "rms norm": lambda h, keep: h * torch.rsqrt(h.square().mean(-1, True) + 1e-6),
    "normalize": lambda h, keep: F.normalize(h * keep[..., None], dim=-1),
    "spread": lambda h, keep: h / (1 + h.std(-1, keepdim=True)),
    "log1p": lambda h, keep: h.abs().log1p() * h.sign(),
    "asinh": lambda h, keep: h.asinh() + h.atan(),
    "cumsum": lambda h, keep: h.cumsum(1),
    "sort": lambda h, keep: h.sort(-1).values,
    "einsum": lambda h, keep: torch.einsum("bld,blm->bmd", h, (keep[:, None] & keep[..., None]).float()),
    "pool": lambda h, keep: F.avg_pool1d(h, 3, 1, 1) + F.max_pool1d(h, 3, 1, 1),
}


class Network(nn.Module):
    """One output comes through a quantizer, and one through float operators alone, whose errors nothing clips."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        self.form = choose.choice(["bool", "padding", "long", "float", "additive", "lengths"])
        self.steps = [choose.sample(list(STEPS), choose.randint(1, 2)) for _ in range(2)]
        self.has_words = choose.random() < 0.5
        self.embedding, self.fc = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask, words):
        keep = {
            "bool": lambda: mask,
            "padding": lambda: ~mask,
            "long": mask.bool,
            "float": lambda: mask > 0.5,
            "additive": lambda: mask == 0,
            "lengths": lambda: torch.arange(x.size(1)) < mask[:, None],
        }[self.form]()
        h = x + self.embedding(words) if self.has_words else x * (words != 0).unsqueeze(-1)
        for name in self.steps[0]:
            h = STEPS[name](h, keep)
        y = self.fc(h)
        h = x
        for name in self.steps[1]:
            h = STEPS[name](h, keep)
        return y, h

    def inputs(self, count, size=1.0, padded=True):
        lengths = torch.randint(0, LENGTH + 1, (count,)) if padded else torch.full((count,), LENGTH)
        keep = torch.arange(LENGTH) < lengths[:, None]
        keep[::2] = keep[::2].flip(1)
        additive = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)
        masks = {"bool": keep, "padding": ~keep, "long": keep.long(), "float": keep.float(), "additive": additive}
        words = torch.randint(0 if padded else 1, WORDS if padded else 4, keep.shape)
        return size * torch.randn(count, LENGTH, WIDTH), masks.get(self.form, lengths), words
