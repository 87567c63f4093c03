"""Seeded random networks of the kind that FPGA tools build. Every scale is a power of two, so nothing may differ."""

import random

import torch
from models import Lambda, po2
from torch import nn

import core
from core.nn import (
    ClampQuantAccumulator,
    QuantActivation,
    QuantAdaptiveAvgPool2d,
    QuantAvgPool2d,
    QuantCat,
    QuantConv1d,
    QuantConv2d,
    QuantEltwiseAdd,
    QuantHardTanh,
    QuantIdentity,
    QuantLinear,
    QuantReLU,
    QuantSigmoid,
    QuantTanh,
    TruncQuantAccumulator,
)
from core.quant import Binary, IntBias, Ternary, Trunc

HAND_ON = {"return_quant_tensor": True}
ROUNDINGS = ["half_even"] * 5 + ["half_up", "floor", "half_away", "ceil", "to_zero"]


def rich_in_ties(count, *shape):
    """Multiples of 1/64, so that many lie halfway between two steps of a coarser grid."""
    return (torch.randn(count, *shape) * 64).round() / 64


def make_gains_hostile(model):
    """Gives each batch norm a negative, a zero and two tiny gains, and leaves its other channels as they are."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            factors = torch.tensor([-1.0, 1.0, 1e-6, -1e-7, 0.0])[: layer.num_features]
            layer.weight.data[: len(factors)] *= factors
    return model


class Builder:
    """With `fixed_point`, it leaves out the functions, roundings and pools that hls4ml has no exact form for."""

    def __init__(self, seed, fixed_point=False):
        self.rng, self.fixed_point = random.Random(seed), fixed_point
        self.pick = lambda *options: self.rng.choice(options)
        torch.manual_seed(seed)
        self.dims = self.pick(0, 1, 2, 2, 2)
        self.x = rich_in_ties(12, self.pick(1, 2, 3) if self.dims else 9, *[(), (11,), (8, self.pick(8, 7))][self.dims])
        self.mostly_binary = self.chance(0.25)
        self.model = nn.Sequential(
            QuantIdentity(self.pick(po2(8), po2(4), po2(3, signed=False), self.sign()), **HAND_ON)
        )

    def chance(self, probability):
        return self.rng.random() < probability

    def shape(self):
        return self.model(self.x).shape[1:]

    def sign(self):
        return Binary() if self.mostly_binary else self.pick(Binary(), Ternary())

    def weights(self):
        if self.chance(0.85 if self.mostly_binary else 0.15):
            return Binary(power_of_two=True, per_channel=self.chance(0.2))
        options = {"per_channel": self.chance(0.3), "narrow": self.chance(0.7), "symmetric": self.chance(0.9)}
        return self.pick(Ternary(power_of_two=True), *[po2(bits, **options) for bits in (2, 3, 4, 6)])

    def spec(self):
        rounding = self.rng.choice(ROUNDINGS[:7] if self.fixed_point else ROUNDINGS)
        return po2(self.pick(2, 3, 4, 5), rounding=rounding, symmetric=self.chance(0.9))

    def activation(self):
        if self.chance(0.8 if self.mostly_binary else 0.1):
            return QuantIdentity(self.sign(), **HAND_ON)
        if not self.fixed_point and self.chance(0.15):
            leaky = QuantActivation(nn.LeakyReLU(0.25), self.spec(), **HAND_ON)
            return self.pick(QuantSigmoid(self.spec(), **HAND_ON), QuantTanh(self.spec(), **HAND_ON), leaky)
        layer, spec = self.pick(
            *[(QuantReLU, self.spec())] * 4,
            *[(QuantIdentity, self.spec()), (QuantHardTanh, self.spec())],
            *[(QuantReLU, po2(1, signed=False)), (QuantReLU, po2(3, signed=True))],
        )
        return layer(spec, **HAND_ON)

    def norm(self, channels, rank):
        if self.chance(0.3):
            return []
        norm = (nn.BatchNorm2d if rank == 3 else nn.BatchNorm1d)(channels, momentum=None)
        norm.weight.data.uniform_(0.5, 1.5)
        norm.bias.data.normal_(0, 0.3)
        return [norm]

    def matrix(self, shape, outputs, keep_size=False):
        options = {"weight_quant": self.weights(), **self.pick({"bias": False}, {"bias_quant": IntBias(12)}), **HAND_ON}
        if len(shape) == 1:
            return QuantLinear(shape[0], outputs, **options)
        kernel = self.pick(1, 3) if keep_size else self.rng.randint(1, min(3, *shape[1:]))
        padding = kernel // 2 if keep_size else self.pick(0, 0, kernel // 2)
        options["groups"] = self.pick(1, outputs) if shape[0] == outputs else 1
        if shape[0] % 2 == outputs % 2 == 0 and self.chance(0.1):
            options["groups"] = 2
        if not keep_size:
            options |= {"stride": self.pick(1, 1, 2), "dilation": 2 if min(shape[1:]) > 5 and self.chance(0.15) else 1}
        return (QuantConv1d, QuantConv2d)[len(shape) - 2](shape[0], outputs, kernel, padding=padding, **options)

    def unit(self, shape, outputs):
        keep = self.matrix(shape, outputs, keep_size=True)
        return nn.Sequential(keep, *self.norm(outputs, len(shape)), self.activation())

    def max_pool(self):
        shape = self.shape()
        if len(shape) == 1 or min(shape[1:]) < 3 or (self.fixed_point and len(shape) == 2):
            return []
        options = self.pick((2, 2), (2, 2), (2, 1), (3, 2), (2, 2) if self.fixed_point else (3, 2, 1))
        return [(nn.MaxPool1d, nn.MaxPool2d)[len(shape) - 2](*options)]

    def add_layer(self):
        shape = self.shape()
        outputs = self.pick(shape[0], 4, 6)
        self.model.append(self.matrix(shape, outputs))
        if self.chance(0.15) and not (self.fixed_point and self.model[-1].weight_quant.form.channels):
            self.model.append(self.pick(TruncQuantAccumulator, ClampQuantAccumulator)(self.pick(4, 6, 10), **HAND_ON))
        place = self.pick(0, 1, 2, 2, None, None, None)
        for index, layers in enumerate([self.norm(outputs, len(shape)), [self.activation()], []]):
            self.model.extend((self.max_pool() if index == place else []) + layers)

    def add_residual(self):
        shape = self.shape()
        shared = QuantEltwiseAdd(input_quant=po2(4), **HAND_ON)
        add = self.pick(shared, shared, lambda a, b: a + b, lambda a, b: a - b)
        branch = self.unit(shape, shape[0])
        branch = branch[:-1] if add is shared and self.chance(0.5) else branch
        parts = [branch, self.pick(nn.Identity(), nn.Identity(), self.activation())]
        self.rng.shuffle(parts)
        self.model.append(Lambda(lambda m, x: m.add(m.a(x), m.b(x)), add=add, a=parts[0], b=parts[1]))
        self.model.extend([self.activation()] * self.chance(0.8))

    def add_cat(self):
        shape = self.shape()
        cat = self.pick(QuantCat(input_quant=po2(4), **HAND_ON), lambda parts: torch.cat(parts, 1))
        parts = [self.unit(shape, 3), self.pick(nn.Identity(), self.activation(), self.unit(shape, 2))]
        self.rng.shuffle(parts)
        self.model.append(Lambda(lambda m, x: m.cat([m.a(x), m.b(x)]), cat=cat, a=parts[0], b=parts[1]))
        self.model.extend([self.activation()] * self.chance(0.3))

    def add_average(self):
        shape = self.shape()
        if len(shape) == 3 and min(shape[1:]) > 2:
            rounded = {"output_quant": self.spec(), **HAND_ON}
            pools = [
                QuantAvgPool2d(*self.pick((2,), (3, 1), (3, 2, 1)), **rounded),
                QuantAdaptiveAvgPool2d(1, **rounded),
            ]
            truncated = {"output_quant": Trunc(self.pick(2, 3, 4)), **HAND_ON}
            self.model.append(self.pick(*pools, *[QuantAvgPool2d(self.pick(2, 2, (2, 1)), **truncated)] * 2))
        elif len(shape) == 2 and shape[1] > 2 and not self.fixed_point:
            self.model.extend([nn.AvgPool1d(2), self.activation()])

    def network(self):
        self.add_layer()
        for _ in range(self.pick(0, 1, 2, 2)):
            forks = [] if self.fixed_point and self.dims == 1 else [self.add_residual, self.add_cat]
            self.pick(self.add_layer, self.add_layer, self.add_average, *forks)()
        if self.chance(0.8):
            self.model.append(nn.Flatten())
            if self.chance(0.3):
                self.add_layer()
            self.model.append(self.matrix(self.shape(), 5))
        make_gains_hostile(self.model)(self.x)
        core.calibrate(self.model, [self.x], progress=False)
        self.model.append(Lambda(lambda _, y: y.value if isinstance(y, core.QuantTensor) else y))
        return self.model.eval(), self.x


def random_network(seed, **options):
    """A calibrated network and its inputs. A draw that the layers themselves refuse is followed by the next."""
    for attempt in range(100):
        try:
            return Builder(seed * 100 + attempt, **options).network()
        except core.ConfigError:
            continue
    raise AssertionError(f"no network for seed {seed}")
