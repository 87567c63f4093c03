"""The networks of FINN's examples and papers, at reduced width, written once for any quantization library.

A kit makes the layers. `CoreKit` is here; the benchmarks add one for Brevitas.
"""

import itertools

import torch
from models import Lambda
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Int, Trunc


class CoreKit:
    def __init__(self, weight_bits, act_bits):
        self.weight = Binary(power_of_two=True) if weight_bits == 1 else Int(weight_bits, power_of_two=True)
        self.bits = act_bits

    def entry(self, bits=8):
        return qnn.QuantIdentity(Binary() if bits == 1 else Int(bits, power_of_two=True))

    def act(self, **options):
        return self.entry(1) if self.bits == 1 else qnn.QuantReLU(Int(self.bits, power_of_two=True), **options)

    def conv(self, *sizes, **options):
        return qnn.QuantConv2d(*sizes, bias=False, weight_quant=self.weight, **options)

    def conv1d(self, *sizes, **options):
        return qnn.QuantConv1d(*sizes, bias=False, weight_quant=self.weight, **options)

    def deconv(self, *sizes, **options):
        return qnn.QuantConvTranspose2d(*sizes, bias=False, weight_quant=self.weight, **options)

    def linear(self, *sizes):
        return qnn.QuantLinear(*sizes, bias=False, weight_quant=self.weight)

    def add(self):
        return qnn.QuantEltwiseAdd(input_quant=Int(self.bits, power_of_two=True))

    def cat(self):
        return qnn.QuantCat(input_quant=Int(self.bits, signed=False, power_of_two=True))

    def act_and_average(self, size):
        return [self.act(return_quant_tensor=True), qnn.QuantAvgPool2d(size, output_quant=Trunc(self.bits))]


def block(kit, inputs, outputs, kernel=3, **options):
    return [kit.conv(inputs, outputs, kernel, **options), nn.BatchNorm2d(outputs), kit.act()]


def dense(kit, *sizes):
    hidden = [[kit.linear(a, b), nn.BatchNorm1d(b), kit.act()] for a, b in itertools.pairwise(sizes[:-1])]
    return [*(layer for each in hidden for layer in each), kit.linear(*sizes[-2:])]


def cnv(kit):
    layers = [kit.entry(), *block(kit, 3, 16), *block(kit, 16, 16), nn.MaxPool2d(2), *block(kit, 16, 32)]
    layers += [*block(kit, 32, 32), nn.MaxPool2d(2), *block(kit, 32, 64), *block(kit, 64, 64)]
    return [*layers, nn.Flatten(), *dense(kit, 64, 128, 128, 10)]


def mobilenet(kit):
    layers = [kit.entry(), *block(kit, 3, 8, stride=2, padding=1)]
    for inputs, outputs, stride in [(8, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]:
        layers += block(kit, inputs, inputs, stride=stride, padding=1, groups=inputs) + block(kit, inputs, outputs, 1)
    return [*layers[:-1], *kit.act_and_average(4), nn.Flatten(), kit.linear(64, 10)]


def vgg1d(kit):
    layers = [kit.entry()]
    for inputs in (2, 16, 16, 16):
        layers += [kit.conv1d(inputs, 16, 3, padding=1), nn.BatchNorm1d(16), kit.act(), nn.MaxPool1d(2)]
    return [*layers, nn.Flatten(), *dense(kit, 64, 32, 24)]


def tfc(kit):
    return [nn.Flatten(), kit.entry(1), *dense(kit, 784, 64, 64, 64, 10)]


def keywords(kit):
    return [kit.entry(), nn.Flatten(), *dense(kit, 490, 64, 64, 12)]


def resnet(kit):
    def residual(inputs, outputs, stride):
        branch = [*block(kit, inputs, outputs, stride=stride, padding=1), *block(kit, outputs, outputs, padding=1)[:2]]
        skip = block(kit, inputs, outputs, 1, stride=stride)[:2] if stride > 1 else []
        parts = {"branch": nn.Sequential(*branch), "skip": nn.Sequential(*skip), "add": kit.add()}
        return Lambda(lambda m, x: m.add(m.branch(x), m.skip(x)), **parts)

    stem = [kit.entry(), *block(kit, 3, 8, padding=1), residual(8, 8, 1), kit.act(), residual(8, 16, 2)]
    return [*stem, *kit.act_and_average(8), nn.Flatten(), kit.linear(16, 10)]


def _espcn(kit, *upscaling):
    return [kit.entry(), *block(kit, 3, 16, 5, padding=2), *block(kit, 16, 8, padding=1), *upscaling, kit.entry()]


def espcn_subpixel(kit):
    return _espcn(kit, kit.conv(8, 12, 3, padding=1), nn.PixelShuffle(2))


def espcn_transposed(kit):
    return _espcn(kit, kit.deconv(8, 3, 6, stride=2, padding=2))


def espcn_resize(kit):
    return _espcn(kit, nn.Upsample(scale_factor=2), kit.conv(8, 3, 3, padding=1))


def unet(kit):
    def level(width, inner, up):
        below = nn.Sequential(nn.MaxPool2d(2), *block(kit, width, 2 * width, padding=1), *inner, *up)
        joined = Lambda(lambda m, x: m.cat([x, m.below(x)]), below=below, cat=kit.cat())
        return [joined, *block(kit, 2 * width, width, padding=1)]

    inner = level(8, [], [kit.deconv(16, 8, 2, stride=2), nn.BatchNorm2d(8), kit.act()])
    outer = level(4, inner, [nn.Upsample(scale_factor=2), *block(kit, 8, 4, padding=1)])
    return [kit.entry(), *block(kit, 1, 4, padding=1), *outer, kit.conv(4, 2, 1)]


def yolo(kit):
    """YOLOv3-tiny's shape: a pool of stride 1 behind a one-sided pad, a route with an upsampling, and two heads."""

    def heads(m, x):
        neck = m.neck(x)
        return m.coarse(neck), m.fine(m.cat([m.up(neck), x]))

    neck = [nn.MaxPool2d(2), *block(kit, 16, 16, padding=1), nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)]
    parts = {
        "neck": [*neck, *block(kit, 16, 32, padding=1), *block(kit, 32, 16, 1)],
        "coarse": [*block(kit, 16, 16, padding=1), kit.conv(16, 18, 1)],
        "up": [*block(kit, 16, 8, 1), nn.Upsample(scale_factor=2)],
        "fine": [*block(kit, 24, 16, padding=1), kit.conv(16, 18, 1)],
    }
    stem = [kit.entry(), *block(kit, 3, 8, padding=1), nn.MaxPool2d(2), *block(kit, 8, 16, padding=1)]
    return [*stem, Lambda(heads, cat=kit.cat(), **{name: nn.Sequential(*each) for name, each in parts.items()})]


# The layers, the bits of the weights and of the activations, and one sample's shape.
NETWORKS = {
    "cnv": (cnv, 1, 1, (3, 32, 32)),
    "mobilenet": (mobilenet, 4, 4, (3, 32, 32)),
    "vgg1d": (vgg1d, 4, 4, (2, 64)),
    "tfc": (tfc, 1, 1, (1, 28, 28)),
    "keywords": (keywords, 3, 3, (1, 10, 49)),
    "resnet": (resnet, 4, 4, (3, 16, 16)),
    "espcn_subpixel": (espcn_subpixel, 4, 4, (3, 12, 12)),
    "espcn_transposed": (espcn_transposed, 4, 4, (3, 12, 12)),
    "espcn_resize": (espcn_resize, 4, 4, (3, 12, 12)),
    "unet": (unet, 4, 4, (1, 16, 16)),
    "yolo": (yolo, 4, 4, (3, 16, 16)),
}


def network(name, kit=CoreKit):
    """The network in eval mode, with the scales and statistics of its random inputs, and those inputs."""
    layers, weight_bits, act_bits, shape = NETWORKS[name]
    torch.manual_seed(0)
    model, x = nn.Sequential(*layers(kit(weight_bits, act_bits))), (torch.randn(16, *shape) * 64).round() / 64
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = None
    model(x)
    if kit is CoreKit:
        core.calibrate(model, [x], progress=False)
    return model.eval(), x
