"""Small models that many tests share."""

import io

import torch
from torch import nn

import core
from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import Fixed, Int, IntBias


def po2(bits=8, **options):
    return Int(bits, power_of_two=True, **options)


def fixed(scale, bits=8, **options):
    return Int(bits, scale=Fixed(scale), **options)


def on_grid(values, scale, bits=8, **options):
    return QuantIdentity(fixed(scale, bits, **options), return_quant_tensor=True)(torch.as_tensor(values))


def images(count=8):
    return torch.randn(count, 2, 6, 6)


def cnn(bits=4, power_of_two=True):
    """For `images`. Every layer can be an integer kernel."""
    low = Int(bits, power_of_two=power_of_two)
    model = nn.Sequential()
    model.inp = QuantIdentity(Int(8, power_of_two=power_of_two), return_quant_tensor=True)
    model.conv = QuantConv2d(2, 4, 3, weight_quant=low, bias_quant=IntBias())
    model.act = QuantReLU(low, return_quant_tensor=True)
    model.flat = nn.Flatten()
    model.head = QuantLinear(64, 5, weight_quant=low, bias_quant=IntBias())
    return model


def saturating_network(largest, signed):
    """A network and inputs whose codes reach the ends of their ranges together."""
    weights = {"weight_quant": fixed(1.0), "bias_quant": IntBias()}
    model = nn.Sequential(
        QuantConv2d(8, 4, 1, input_quant=fixed(1.0, signed=signed), **weights),
        QuantIdentity(fixed(1024.0, signed=signed), return_quant_tensor=True),
        nn.Flatten(),
        QuantLinear(16, 4, weight_quant=fixed(1.0), bias=False),
    )
    for layer in (model[0], model[3]):
        layer.weight.data = torch.randint(-largest, largest + 1, layer.weight.shape).float()
        layer.weight.data[0], layer.weight.data[1] = largest, -largest
    x = torch.cat([torch.full((1, 8, 2, 2), 255.0), torch.randint(-128, 256, (99, 8, 2, 2)).float()])
    return model, x


def calibrated(model, *inputs):
    core.calibrate(model, [inputs], progress=False)
    return model.eval()


class Lambda(nn.Module):
    """`function(self, x)`, with the given submodules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


class Parallel(nn.ModuleList):
    """Many cases in one export."""

    def forward(self, x):
        return [layer(x) for layer in self]


def apply(function):
    return Lambda(lambda _, x: function(x))


def round_trip(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def snapshot(model):
    """All that a verb must leave as it was, in a form that compares with `==`."""
    state = {
        name: (x.dtype, x.shape, x.cpu().flatten().view(torch.uint8).tolist()) for name, x in model.state_dict().items()
    }
    modules = [(name, type(m), m.training, len(m._forward_hooks), sorted(vars(m))) for name, m in model.named_modules()]
    return state, modules, torch.get_rng_state().tolist()


def varying(y):
    """What differs between samples. A random network's output is mostly its biases, which would hide an error."""
    return y - y.mean(0)


def sqnr(found, expected):
    """In decibels."""
    return 20 * torch.log10(expected.norm() / (found - expected).norm()).item()
