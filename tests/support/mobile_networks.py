"""Float networks of the kinds that run on phones and microcontrollers."""

import random

import torch
import torch.nn.functional as F
from float_networks import Block, settled
from models import Lambda
from torch import nn


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU6):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def squeeze_and_excite(channels):
    def forward(m, x):
        return x * F.hardsigmoid(m.up(m.down(F.adaptive_avg_pool2d(x, 1)).relu()))

    return Lambda(forward, down=nn.Conv2d(channels, channels // 4, 1), up=nn.Conv2d(channels // 4, channels, 1))


def inverted(inputs, outputs, stride, kernel=3, activation=nn.ReLU6, gated=False):
    wide = 4 * inputs
    body = nn.Sequential(
        unit(inputs, wide, activation=activation),
        unit(wide, wide, kernel, stride, wide, activation),
        squeeze_and_excite(wide) if gated else nn.Identity(),
        unit(wide, outputs, activation=nn.Identity),
    )
    return Lambda(lambda m, x: x + m.body(x), body=body) if stride == 1 and inputs == outputs else body


def head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, 12))


def resnet():
    stem = unit(3, 8, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)
    return settled(nn.Sequential(*stem, Block(8, 8), Block(8, 16), head(16))), (3, 32, 32)


def mobilenet_v2():
    blocks = inverted(8, 8, 1), inverted(8, 12, 2), inverted(12, 12, 1)
    return settled(nn.Sequential(unit(3, 8, 3, 2), *blocks, unit(12, 32), head(32))), (3, 32, 32)


def mobilenet_v3():
    hard = {"kernel": 5, "activation": nn.Hardswish, "gated": True}
    blocks = inverted(8, 8, 2, activation=nn.ReLU, gated=True), inverted(8, 12, 2, **hard), inverted(12, 12, 1, **hard)
    last = head(12), nn.Hardswish(), nn.Linear(12, 12)
    return settled(nn.Sequential(unit(3, 8, 3, 2, activation=nn.Hardswish), *blocks, *last)), (3, 32, 32)


def keyword_spotter():
    """It takes 49 frames of 10 coefficients."""
    pairs = [each for _ in range(2) for each in (unit(16, 16, 3, 1, 16, nn.ReLU), unit(16, 16, activation=nn.ReLU))]
    stem = nn.Unflatten(1, (1, 49)), nn.Conv2d(1, 16, (10, 4), 2, (5, 1)), nn.ReLU()
    last = nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(16, 12), nn.Softmax(1)
    return settled(nn.Sequential(*stem, *pairs, *last)), (49, 10)


def random_network(seed):
    """With the shape of a sample."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    dims = rng.choice([1, 2, 2])
    conv, transposed, maximum, average, norm = (
        getattr(nn, f"{name}{dims}d") for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "BatchNorm")
    )

    def activation():
        kinds = nn.ReLU, nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid, nn.SiLU
        return rng.choice([*kinds, nn.Sigmoid, nn.Tanh, nn.PReLU, nn.Identity])()

    def mixing(channels, stride=1):
        kernel, dilation, groups = rng.choice([1, 3]), rng.choice([1, 1, 2]), rng.choice([1, 2, channels])
        layer = conv(channels, channels, kernel, stride, dilation * (kernel // 2), dilation, groups, rng.random() < 0.7)
        layer.weight.data *= 3
        return nn.Sequential(layer, *[norm(channels)] * (rng.random() < 0.3), activation())

    def step(channels, size):
        joins = torch.add, torch.mul, lambda a, b: torch.cat([a, b], 1), lambda a, b: (a - b).relu()
        mode = rng.choice(["nearest", ("linear", "bilinear")[dims - 1]])
        choices = [
            lambda: mixing(channels, rng.choice([1, 2])),
            lambda: Lambda(lambda m, x, join=rng.choice(joins): join(x, m.side(x)), side=mixing(channels)),  # noqa: B008
            lambda: Lambda(lambda m, x, join=rng.choice(joins): join(x, m.side(x)), side=mixing(channels)),  # noqa: B008
            lambda: transposed(channels, 4, rng.choice([2, 3, 4]), 2, rng.choice([0, 1]), rng.choice([0, 1])),
            lambda: nn.Upsample(size=rng.randint(3, 11), mode=mode),
            lambda: nn.Sequential(norm(channels), activation()),
        ]
        pools = [lambda: rng.choice([maximum, average])(rng.choice([2, 3]), rng.choice([1, 2]), rng.choice([0, 1]))]
        return rng.choice(choices + pools * 2 * (size > 3))()

    shape = (3, *[rng.choice([7, 8])] * dims)
    model, x = nn.Sequential(conv(3, 4, 3, padding=1), activation()).eval(), torch.zeros(1, *shape)
    for _ in range(rng.randint(2, 5)):
        model.append(step(*model(x).shape[1:3]).eval())
    model.extend([getattr(nn, f"AdaptiveAvgPool{dims}d")(1)] * (rng.random() < 0.5) + [nn.Flatten()])
    model.extend([nn.Linear(model(x).shape[1], 10), *[nn.Softmax(1)] * (rng.random() < 0.3)])
    return settled(model), shape
