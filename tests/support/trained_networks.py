"""Networks of the kinds that FPGA users build, trained for a moment on scikit-learn's digits."""

import torch
import torch.nn.functional as F
from dataflow_networks import make_gains_hostile
from models import Lambda
from sklearn.datasets import load_digits
from torch import nn

from core.nn import QuantAvgPool2d, QuantConv2d, QuantEltwiseAdd, QuantIdentity, QuantLinear, QuantReLU
from core.quant import Binary, Fixed, Int, Ternary, Trunc


class Kit:
    """Layers of one width."""

    def __init__(self, bits, power_of_two=True):
        self.bits, self.exact = bits, {"power_of_two": power_of_two}
        self.weights = {"bias": False, "weight_quant": {1: Binary, 2: Ternary}.get(bits, self.spec)(**self.exact)}

    def spec(self, bits=None, **options):
        return Int(bits or self.bits, **(self.exact | options))

    def entry(self):
        """Pixels are sixteenths, so that every second value is a tie."""
        return QuantIdentity(Int(4, signed=False, scale=Fixed(1 / 8 if self.exact["power_of_two"] else 0.13)))

    def act(self, **options):
        return QuantIdentity(Binary(), **options) if self.bits == 1 else QuantReLU(self.spec(), **options)

    def conv(self, inputs, outputs, kernel, **options):
        return nn.Sequential(QuantConv2d(inputs, outputs, kernel, **self.weights, **options), nn.BatchNorm2d(outputs))

    def linear(self, inputs, outputs):
        return nn.Sequential(QuantLinear(inputs, outputs, **self.weights), nn.BatchNorm1d(outputs), self.act())

    def head(self, inputs):
        return nn.Sequential(nn.Flatten(), QuantLinear(inputs, 10, **self.weights))

    def mlp(self):
        return nn.Sequential(nn.Flatten(), self.entry(), self.linear(64, 48), self.linear(48, 32), self.head(32))

    def cnn(self):
        first = [self.entry(), self.conv(1, 12, 3, padding=1), self.act(), nn.MaxPool2d(2)]
        return nn.Sequential(*first, self.conv(12, 16, 3), self.act(), nn.Flatten(), self.linear(64, 32), self.head(32))

    def strided(self):
        """Without pools, which FINN has only in HLS."""
        first = [self.entry(), self.conv(1, 8, 3, padding=1), self.act(), self.conv(8, 12, 3, stride=2), self.act()]
        return nn.Sequential(*first, nn.Flatten(), self.linear(108, 32), self.head(32))

    def depthwise(self):
        block = [self.conv(8, 8, 3, padding=1, stride=2, groups=8), self.act(), self.conv(8, 16, 1)]
        pool = [self.act(return_quant_tensor=True), QuantAvgPool2d(2, output_quant=Trunc(self.bits))]
        return nn.Sequential(self.entry(), self.conv(1, 8, 3, padding=1), self.act(), *block, *pool, self.head(64))

    def residual(self):
        def block(stride):
            branch = nn.Sequential(
                self.conv(8, 8, 3, padding=1, stride=stride), self.act(), self.conv(8, 8, 3, padding=1)
            )
            parts = {"branch": branch, "skip": nn.Identity() if stride == 1 else self.conv(8, 8, 1, stride=stride)}
            parts |= {"add": QuantEltwiseAdd(input_quant=self.spec(5)), "act": self.act()}
            return Lambda(lambda m, x: m.act(m.add(m.branch(x), m.skip(x))), **parts)

        stem = [self.entry(), self.conv(1, 8, 3, padding=1), self.act(), nn.MaxPool2d(2)]
        return nn.Sequential(*stem, block(1), block(2), self.head(32))


def trained(kind, bits, power_of_two=True):
    """The network, with negative, zero and tiny gains in each batch norm, and digits that it has not seen."""
    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    model = getattr(Kit(bits, power_of_two), kind)()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(120):
        batch = torch.randint(1500, (50,))
        logits = model(images[batch])
        optimizer.zero_grad()
        F.cross_entropy(3 * logits / logits.std(), labels[batch]).backward()
        optimizer.step()
        if step == 0:  # and they stay so, since only the other channels learn
            make_gains_hostile(model)
            hostile = {layer: layer.weight[:5].detach().clone() for layer in model.modules() if hasattr(layer, "eps")}
        for layer, gains in hostile.items():
            layer.weight.data[:5] = gains
    model.eval()
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    assert accuracy > 0.5, f"the network has not learned: {accuracy:.0%}"
    return model, images[1500:]
