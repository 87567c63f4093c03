"""What `check` lets pass, FINN builds and computes right."""

import os

import pytest
import torch
import torch.nn.functional as F
from dataflow_networks import random_network, rich_in_ties
from finn_flow import build, build_file
from models import Lambda, Parallel, apply, calibrated, fixed, po2
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Fixed, IntBias, LearnedBits, Ternary, Trunc

ON_HOST = {
    "Transpose",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Cast",
    "DequantizeLinear",
    "Sum",
    "LogSoftmax",
    "Exp",
    "DepthToSpace",
}
WEIGHTS = {"weight_quant": po2(3), "bias": False}
BINARY = {"weight_quant": Binary(power_of_two=True), "bias": False}


def assert_builds(model, x, tolerance=0.0):
    design = build(core.export(model, "finn", x[:1], verify=False), x)
    assert set(design.software) <= ON_HOST
    design.assert_gives(model(x), tolerance)
    return design


def conv(inputs, outputs, kernel, **options):
    return qnn.QuantConv2d(inputs, outputs, kernel, **(WEIGHTS | options))


def deconv(inputs, outputs, kernel, **options):
    return qnn.QuantConvTranspose2d(inputs, outputs, kernel, **WEIGHTS, **options)


def relu(**options):
    return qnn.QuantReLU(po2(3), **options)


def falling(channels):
    norm = nn.BatchNorm2d(channels)
    norm.weight.data[::2] = -1
    return norm


def pool_with_two_readers():
    add = Lambda(lambda m, x: m.add(m.conv(x), x), conv=conv(4, 4, 1), add=qnn.QuantEltwiseAdd(input_quant=po2(4)))
    return [conv(2, 4, 3), relu(), nn.MaxPool2d(2), add]


def head(inputs):
    return qnn.QuantLinear(inputs, 3, **WEIGHTS)


def scale_bias():
    layer = qnn.QuantScaleBias(4, weight_quant=po2(4, per_channel=True), bias_quant=IntBias(), input_quant=po2(6))
    layer.weight.data, layer.bias.data = torch.tensor([1.5, -0.7, 0.0, 0.4]), torch.randn(4) / 4
    return layer


STRUCTURES = {
    "a scale and a bias, dropout, learned widths and fixed signs": lambda: [
        *(conv(2, 4, 3, weight_quant=po2(LearnedBits(4))), scale_bias(), qnn.QuantReLU(po2(LearnedBits(3)))),
        *(qnn.QuantDropout(), nn.Flatten(), qnn.HadamardClassifier(64, 3).as_linear()),
    ],
    "a residual on a flattened image": lambda: [
        *(conv(2, 3, 5), relu(), nn.Flatten()),
        Lambda(lambda m, x: m.act(m.layer(x)) + x, layer=qnn.QuantLinear(12, 12, **WEIGHTS), act=relu()),
    ],
    "two heads, and their features": lambda: [
        conv(2, 2, 3),
        relu(),
        nn.Flatten(),
        Parallel([head(32), nn.Identity(), head(32)]),
    ],
    "a head beside a convolution": lambda: [
        *(conv(2, 2, 3), relu()),
        Parallel([nn.Sequential(nn.Flatten(), head(32)), nn.Sequential(conv(2, 2, 3), relu(), nn.Flatten(), head(8))]),
    ],
    "a depthwise layer of one pixel first": lambda: [conv(2, 2, 1, groups=2), relu()],
    "a pool with two readers": pool_with_two_readers,
    "a falling function after a pool": lambda: [conv(2, 4, 3), nn.MaxPool2d(2), falling(4), relu()],
    "windows on one pixel": lambda: [
        *(conv(2, 4, 6, stride=7), relu(), conv(4, 4, 3, padding=1), relu()),
        *(conv(4, 4, 1, groups=4), relu(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ],
    "average pools": lambda: [
        *(conv(2, 4, 1), qnn.QuantIdentity(po2(2)), qnn.QuantAvgPool2d(3, 1, output_quant=po2(4)), relu()),
        *(apply(lambda x: F.avg_pool2d(x, 2, 2, 1)), conv(4, 3, 2), apply(lambda x: x.mean((2, 3)))),
    ],
    "transposed convolutions of every geometry": lambda: [
        *(deconv(2, 4, (3, 2), stride=(2, 1), padding=(1, 0), output_padding=(1, 0)), relu()),
        *(deconv(4, 4, 2, stride=2, dilation=2, groups=4), relu(), deconv(4, 2, 1)),
    ],
    "upsampling, by two factors and of sums": lambda: [
        *(nn.Upsample(scale_factor=(1, 2)), conv(2, 4, 3), nn.Upsample(scale_factor=3), falling(4), relu()),
        conv(4, 2, 3),
    ],
    "padding before a pool and a convolution": lambda: [
        *(nn.ZeroPad2d((2, 0, 1, 0)), conv(2, 4, 3, padding=1), relu(), nn.ZeroPad2d(1), nn.MaxPool2d(2)),
    ],
    "a pixel shuffle between layers": lambda: [conv(2, 8, 3), nn.PixelShuffle(2), falling(2), relu(), conv(2, 2, 3)],
    "a sequence that grows": lambda: [
        *(qnn.QuantConv1d(2, 4, 9, stride=4, **WEIGHTS), relu(), nn.Upsample(scale_factor=2), nn.ZeroPad1d((2, 0))),
        qnn.QuantConvTranspose1d(4, 2, 3, stride=2, **WEIGHTS),
    ],
    "a sequence": lambda: [
        *(qnn.QuantConv1d(2, 4, 3, padding=2, dilation=2, **WEIGHTS), relu(), nn.MaxPool1d(2)),
        qnn.QuantConv1d(4, 4, 3, groups=4, weight_quant=po2(4), bias_quant=IntBias(), input_quant=po2(4)),
    ],
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_that_finn_takes_in_one_form_only(name):
    x, layers = rich_in_ties(4, 2, 6, 6), STRUCTURES[name]()
    x = x.flatten(2) if isinstance(layers[0], nn.Conv1d) else x
    assert_builds(calibrated(nn.Sequential(qnn.QuantIdentity(po2(4)), *layers), x), x)


def test_a_sequence_with_two_readers():
    branches = [qnn.QuantConv1d(2, 2, 3, input_quant=po2(bits), **WEIGHTS) for bits in (3, 4)]
    x = rich_in_ties(4, 2, 6)
    assert_builds(calibrated(Parallel(branches), x), x)


def test_an_image_that_one_of_two_readers_flattens():
    flat = nn.Sequential(nn.Flatten(), qnn.QuantLinear(72, 3, input_quant=po2(8), **WEIGHTS))
    x = rich_in_ties(4, 2, 6, 6)
    assert_builds(calibrated(Parallel([flat, conv(2, 2, 3, input_quant=po2(4))]), x), x)


def test_a_truncating_pool_is_one_layer():
    x, pool = rich_in_ties(4, 2, 6, 6), qnn.QuantAvgPool2d(3, output_quant=Trunc(3))
    model = nn.Sequential(relu(return_quant_tensor=True), pool, nn.Flatten(), qnn.QuantLinear(8, 3, **WEIGHTS))
    design = assert_builds(calibrated(model, x), x, tolerance=1e-6)  # a ninth is no power of two
    assert (design.count("Pool"), design.count("Thresholding")) == (1, 1)


@pytest.mark.parametrize("shape", [(3, 5), (12,)])
def test_thresholds_for_each_channel_of_an_input_that_is_no_image(shape):
    x, norm = rich_in_ties(4, *shape), nn.BatchNorm1d(3)
    norm.weight.data = torch.tensor([1.0, -2.0, 0.5])
    model = nn.Sequential(apply(lambda x: x.view(len(x), 3, -1)), norm, relu(), nn.MaxPool1d(2))
    assert_builds(calibrated(model, x), x)


@pytest.mark.parametrize("gains", [[0.0, 1.0, 1.0], [1.0, 1.0, 1.0]])
def test_high_thresholds_survive_in_an_xnor_layer(gains):
    """FINN sizes the count of equal bits by the weights of one sign: 15 at most here, where inputs reach 24."""
    layer, norm = qnn.QuantLinear(24, 3, weight_quant=Binary(scale=Fixed(1.0)), bias=False), nn.BatchNorm1d(3)
    layer.weight.data = torch.tensor([1.0, -1.0]).repeat(3, 12)
    norm.weight.data, norm.bias.data = torch.tensor(gains), torch.tensor([-1.0, -21.0, 3.0])
    model = nn.Sequential(qnn.QuantIdentity(Binary()), layer, norm, qnn.QuantIdentity(Ternary())).eval()
    x = layer.weight.data[0] * torch.where(torch.arange(24) < torch.arange(0, 16)[:, None], -1, 1)
    assert ("XnorPopcountMatMul" in assert_builds(model, x).streamlined) == (0.0 in gains)


def test_a_binary_input_in_integers():
    x = torch.randn(4, 16).sign()
    layers = [qnn.QuantLinear(16, 8, **BINARY), qnn.QuantIdentity(Binary()), qnn.QuantLinear(8, 3, **BINARY)]
    model = nn.Sequential(qnn.QuantIdentity(Binary()), *layers)
    design = build(core.export(model, "finn", x, integer_input=True, verify=False), x)
    assert design.floats == []
    design.assert_gives(model(x))


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", 4))))
def test_random_networks(seed):
    model, x = random_network(seed)
    try:
        assert_builds(model, x[:4])
    except core.UnsupportedError as error:
        refusal = error.cause
    else:
        return
    assert "pads" in refusal or "bits" in refusal


@pytest.mark.parametrize("kernel", [2, 3])
def test_finn_takes_a_qonnx_file_that_draws_no_warning(kernel):
    x = torch.randn(4, 2, 6, 6)
    first = conv(2, 4, 3, bias=True, bias_quant=IntBias(), input_quant=fixed(0.11, 4))
    pool = [
        qnn.QuantReLU(fixed(0.07, 4), return_quant_tensor=True),
        qnn.QuantAvgPool2d(kernel, 4 - kernel, output_quant=Trunc(4)),
    ]
    signs = [qnn.QuantLinear(16, 8, weight_quant=po2(3, per_channel=True)), qnn.QuantIdentity(Binary(scale=Fixed(0.3)))]
    bits = [qnn.QuantLinear(8, 8, **WEIGHTS), qnn.QuantIdentity(fixed(0.37, 1, signed=False))]
    model = nn.Sequential(first, *pool, nn.Flatten(), *signs, *bits, qnn.QuantLinear(8, 3, **WEIGHTS)).eval()
    assert core.check(model, "qonnx", x).problems == ()
    design = build_file(core.export(model, "qonnx", x).model, x, model(x).detach())
    assert (design.count("MVAU"), design.count("Pool")) == (4, 1)
    design.assert_gives(model(x), tolerance=1e-5)
