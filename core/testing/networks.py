"""The small networks that a target is tried on. No target need take them all."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import nn as qnn
from core.quant import Binary, Int, IntBias, LearnedBits, Ternary

_IMAGE, _VECTOR = (2, 6, 6), (6,)


class Case(NamedTuple):
    """A model that `is_float` goes through `quantize` first. `shapes` are those of one sample's inputs."""

    name: str
    build: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]
    is_float: bool = False


def _exact(bits: int | LearnedBits, **options: Any) -> Int:
    return Int(bits, power_of_two=True, **options)


def _weights(**options: Any) -> dict[str, Any]:
    return {"weight_quant": _exact(4, **options), "bias_quant": IntBias()}


def _mlp(first: Any, hidden: Any, **weights: Any) -> nn.Sequential:
    return nn.Sequential(
        qnn.QuantIdentity(first, return_quant_tensor=True),
        qnn.QuantLinear(6, 8, **weights),
        qnn.QuantReLU(hidden, return_quant_tensor=True),
        qnn.QuantLinear(8, 3, **weights),
    )


def _signs() -> nn.Module:
    return nn.Sequential(
        qnn.QuantIdentity(_exact(4)),
        qnn.QuantLinear(6, 8, bias=False, weight_quant=Ternary(power_of_two=True)),
        qnn.QuantIdentity(Binary()),
        qnn.QuantLinear(8, 3, bias=False, weight_quant=Binary(power_of_two=True)),
    )


def _small_cnn() -> nn.Module:
    return nn.Sequential(
        qnn.QuantIdentity(_exact(8), return_quant_tensor=True),
        qnn.QuantConv2d(2, 4, 3, stride=2, padding=1, **_weights(), return_quant_tensor=True),
        qnn.QuantReLU(_exact(4), return_quant_tensor=True),
        nn.Flatten(),
        qnn.QuantLinear(36, 3, **_weights()),
    )


def _cnn(**geometry: Any) -> nn.Module:
    norm = nn.BatchNorm2d(4)
    norm.weight.data = torch.tensor([1.5, -0.7, 0.0, 0.4])
    norm.bias.data.normal_(0, 0.3)
    return nn.Sequential(
        qnn.QuantIdentity(_exact(8), return_quant_tensor=True),
        qnn.QuantConv2d(2, 4, 3, **geometry, **_weights(per_channel=True)),
        norm,
        qnn.QuantReLU(_exact(4), return_quant_tensor=True),
        qnn.QuantMaxPool2d(2, return_quant_tensor=True),
        nn.Flatten(),
        qnn.QuantLinear(36, 3, **_weights()),
    )


class _Shared(nn.Module):
    """One layer on two scales, with two inputs and named outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = (qnn.QuantIdentity(_exact(bits), return_quant_tensor=True) for bits in (8, 3))
        self.layer = qnn.QuantLinear(6, 3, **_weights())

    def forward(self, left: Tensor, right: Tensor) -> dict[str, Tensor]:
        return {"first": self.layer(self.fine(left)), "second": self.layer(self.coarse(right))}


class _Forked(nn.Module):
    """A result with two readers, and outputs in another order than they are computed in."""

    def __init__(self) -> None:
        super().__init__()
        self.entry = qnn.QuantIdentity(_exact(8), return_quant_tensor=True)
        self.relu = qnn.QuantReLU(_exact(8), return_quant_tensor=True)
        self.stem, self.left, self.right = (qnn.QuantLinear(6, 6, **_weights()) for _ in range(3))

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        x = self.relu(self.stem(self.entry(input)))
        first, second = self.left(x), self.right(x)
        return second, first


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.inner, self.side, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 2, 1), nn.Linear(54, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.stem(x)).relu()
        x = (self.inner(x) + x).relu()
        x = F.max_pool2d(torch.cat([x, self.side(x).relu()], 1), 2)
        result: Tensor = self.head(x.flatten(1))
        return result


def _plain_cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))


def _pooled() -> nn.Module:
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 3), nn.ReLU6())


def _decoder(enlarging: nn.Module) -> nn.Module:
    return nn.Sequential(
        qnn.QuantIdentity(_exact(8), return_quant_tensor=True),
        enlarging,
        qnn.QuantReLU(_exact(4), return_quant_tensor=True),
        qnn.QuantConv2d(2, 2, 3, **_weights()),
    )


def _rescaled() -> nn.Module:
    model = _mlp(_exact(8), _exact(LearnedBits(4)), **_weights())
    by_channel = qnn.QuantScaleBias(3, input_quant=_exact(6), **_weights())
    by_channel.weight.data = torch.tensor([1.5, -0.7, 0.4])
    return nn.Sequential(model, qnn.QuantDropout(), by_channel)


def cases() -> Iterator[Case]:
    vector, image = (_VECTOR,), (_IMAGE,)
    mlp = functools.partial(_mlp, _exact(8), _exact(4), **_weights())
    yield Case("MLP", mlp, vector)
    yield Case("MLP with float scales and biases", lambda: _mlp(Int(8), Int(4)), vector)
    yield Case("MLP with zero points", lambda: _mlp(_exact(8, symmetric=False), _exact(4), **_weights()), vector)
    yield Case("MLP that rounds down", lambda: _mlp(_exact(8), _exact(4, rounding="floor"), **_weights()), vector)
    yield Case("MLP of signs", _signs, vector)
    yield Case("CNN", _small_cnn, image)
    yield Case("CNN with a batch norm and scales for each channel", lambda: _cnn(padding=1), image)
    odd = {"padding": 2, "dilation": 2, "groups": 2, "padding_mode": "reflect"}
    yield Case("CNN with groups, dilation and reflection", lambda: _cnn(**odd), image)
    transposed = functools.partial(qnn.QuantConvTranspose2d, 2, 2, 3, 2, 1, 1, **_weights(per_channel=True))
    yield Case("CNN with a transposed convolution", lambda: _decoder(transposed()), image)
    yield Case("CNN with upsampling", lambda: _decoder(qnn.QuantUpsample(scale_factor=2)), image)
    yield Case("MLP with a learned width, dropout and QuantScaleBias", _rescaled, vector)
    yield Case("MLP that ends in a torch layer", lambda: mlp().append(nn.Tanh()), vector)
    yield Case("MLP with two heads", _Forked, vector)
    yield Case("layer called twice", _Shared, vector * 2)
    yield Case("float MLP", lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), vector, True)
    yield Case("float CNN", _plain_cnn, image, True)
    yield Case("float residual network", _Residual, image, True)
    yield Case("float network with a pool and ReLU6", _pooled, image, True)
