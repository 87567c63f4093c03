"""Seeded random networks over all layers and options."""

import random

import torch
from torch import nn

import core
from core import nn as qnn
from core.quant import MSE, AbsMax, Binary, Int, IntBias, Learned, MinMax, Percentile, Ternary

ROUNDINGS = ["half_even", "half_up", "half_away", "floor", "ceil", "to_zero"]


class Branches(nn.Module):
    def __init__(self, left, right, join):
        super().__init__()
        self.left, self.right, self.join = left, right, join

    def forward(self, x):
        a, b = self.left(x), self.right(x)
        if self.join is None:
            return a + b
        return self.join([a, b]) if isinstance(self.join, qnn.QuantCat) else self.join(a, b)


class Builder:
    """`exact` keeps all arithmetic on power-of-two grids. `fusable` keeps to what integer kernels can run."""

    def __init__(self, seed, exact, fusable):
        self.random = random.Random(seed)
        self.exact, self.fusable = exact, fusable
        self.dims = self.random.choice([1, 2, 2, 2])

    def chance(self, probability):
        return self.random.random() < probability

    def odd(self, probability):
        """A chance of something that no integer kernel runs."""
        return self.chance(probability) and not self.fusable

    def options(self):
        return {
            "power_of_two": self.exact or self.chance(0.2),
            "symmetric": self.chance(0.75),
            "signed": self.random.choice([None, None, None, True]),
            "narrow": self.random.choice([None, None, True, False]),
        }

    def activation_spec(self):
        if self.odd(0.06):
            return self.random.choice([Binary, Ternary])(power_of_two=self.exact, scale=MSE())
        bits = 10 if self.odd(0.06) else self.random.choice([2, 3, 4, 6, 8, 8, 8])
        rounding = self.random.choice(ROUNDINGS) if self.odd(0.2) else "half_even"
        rule = self.random.choice([None, None, AbsMax(), MinMax(), Percentile(90)])
        return Int(bits, rounding=rounding, scale=rule, **self.options())

    def weight_spec(self):
        per_channel = self.chance(0.5)
        if self.chance(0.1):
            return self.random.choice([Binary, Ternary])(power_of_two=self.exact, per_channel=per_channel)
        options = self.options()
        options["symmetric"] |= self.fusable and per_channel
        bits = 9 if self.odd(0.05) else self.random.choice([2, 4, 7, 8, 8, 8])
        rule = self.random.choice([None, None, Percentile(80), Learned()])
        return Int(bits, per_channel=per_channel, rounding=self.random.choice(ROUNDINGS), scale=rule, **options)

    def matrix_options(self):
        bias_quant = IntBias(self.random.choice([8, 16, 32, 32]))
        if self.odd(0.25):
            bias_quant = Int(6, power_of_two=True) if self.exact or self.chance(0.5) else None
        return {
            "bias": self.chance(0.7),
            "weight_quant": self.weight_spec(),
            "bias_quant": bias_quant,
            "input_quant": self.activation_spec() if self.chance(0.15) else None,
            "output_quant": self.activation_spec() if self.chance(0.2) else None,
        }

    def activation(self):
        kinds = [qnn.QuantReLU] * 4 + [qnn.QuantIdentity, qnn.QuantHardTanh]
        if not self.exact and not self.fusable:
            kinds += [qnn.QuantTanh, qnn.QuantSigmoid]
        return self.random.choice(kinds)(self.activation_spec(), return_quant_tensor=True)

    def conv(self, channels, out, size, keep_size=False):
        kernel, dilation = self.random.choice([1, 2, 3]), self.random.choice([1, 1, 2])
        dilation = dilation if (kernel - 1) * dilation < size else 1
        kernel = min(kernel, size)
        geometry = {"padding": "same"}
        if not keep_size and self.chance(0.6):
            geometry = {"padding": self.random.choice([0, 1]), "stride": self.random.choice([1, 2])}
        mode = self.random.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"]) if size > 2 else "zeros"
        groups = self.random.choice([g for g in (1, 1, 2, channels) if channels % g == out % g == 0])
        layer = qnn.QuantConv1d if self.dims == 1 else qnn.QuantConv2d
        geometry |= {"dilation": dilation, "groups": groups, "padding_mode": mode}
        layers = [layer(channels, out, kernel, **geometry, **self.matrix_options())]
        if not self.exact and self.odd(0.3):
            norm = (nn.BatchNorm1d if self.dims == 1 else nn.BatchNorm2d)(out)
            norm.weight.data.normal_()
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.001, 2)
            layers.append(norm)
        if self.chance(0.15):
            layers.append(self.random.choice([nn.ReLU(inplace=True), nn.ReLU6(), nn.Dropout()]))
        return nn.Sequential(*layers, self.activation())

    def pool(self, size):
        kernel = self.random.choice([2, 3]) if size > 2 else 1
        geometry = {"stride": self.random.choice([1, 2]), "padding": self.random.randint(0, kernel // 2)}
        geometry["ceil_mode"] = self.chance(0.4)
        if self.dims == 1:
            return qnn.QuantMaxPool1d(kernel, **geometry, return_quant_tensor=True)
        after = {"output_quant": self.activation_spec(), "return_quant_tensor": True}
        return self.random.choice(
            [
                qnn.QuantMaxPool2d(kernel, **geometry, return_quant_tensor=True),
                nn.MaxPool2d(kernel, **geometry),
                qnn.QuantAvgPool2d(kernel, **geometry, count_include_pad=self.chance(0.5), **after),
                qnn.QuantAdaptiveAvgPool2d(self.random.choice([1, size // 2 if size % 2 == 0 else 1]), **after),
            ]
        )

    def block(self, channels, size):
        kind = self.random.choice(["conv", "conv", "pool", "add", "cat"])
        if kind == "conv":
            return self.conv(channels, self.random.choice([2, 4, 8]), size)
        if kind == "pool":
            return self.pool(size)
        shared = {"input_quant": self.activation_spec() if self.chance(0.4) else None}
        join = qnn.QuantCat(**shared) if kind == "cat" else self.random.choice([qnn.QuantEltwiseAdd(**shared), None])
        branches = Branches(nn.Identity(), self.conv(channels, channels, size, keep_size=True), join)
        return nn.Sequential(branches, self.activation())


def random_network(seed, exact, fusable=False):
    """A calibrated network in eval mode, and a function that draws inputs for it."""
    torch.manual_seed(seed)
    builder = Builder(seed, exact, fusable)
    shape = (builder.random.choice([1, 2, 4]), *[builder.random.choice([6, 7, 12])] * builder.dims)
    x = torch.randn(16, *shape)
    model = nn.Sequential(qnn.QuantIdentity(builder.activation_spec(), return_quant_tensor=True))
    with torch.no_grad():
        for _ in range(builder.random.randint(2, 5)):
            _, channels, size, *_ = model(x).shape
            model.append(builder.block(channels, size))
        model.append(nn.Flatten())
        model.append(qnn.QuantLinear(model(x).shape[1], 8, **builder.matrix_options()))
        model.append(builder.activation())
        model.append(qnn.QuantLinear(8, 4, **builder.matrix_options()))
    core.calibrate(model, [x], progress=False)
    return model.eval(), lambda count: 1.5 * torch.randn(count, *shape)
