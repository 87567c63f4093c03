"""hls4ml's compiled C++ simulation against PyTorch."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dataflow_networks import random_network, rich_in_ties
from float_networks import Residual, settled
from hls4ml_flow import simulate
from models import Lambda, calibrated, fixed, po2
from torch import nn
from trained_networks import trained

import core
from core import nn as qnn
from core.quant import Binary, Fixed, Int, IntBias, LearnedBits, Ternary, Trunc


def assert_simulates(model, x, io_type="io_parallel", tolerance=0.0):
    outputs = simulate(core.export(model, "hls4ml", x[:1]).model, x, io_type)
    np.testing.assert_allclose(outputs, model(x).detach().flatten(1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "bits", "io_type"),
    [("mlp", 1, "io_parallel"), ("mlp", 2, "io_parallel"), ("cnn", 4, "io_stream"), ("residual", 4, "io_parallel")],
)
def test_trained_networks_are_equal_bit_for_bit(kind, bits, io_type):
    assert_simulates(*trained(kind, bits), io_type)


def test_a_quantized_float_model_is_equal_bit_for_bit():
    x = rich_in_ties(32, 2, 6, 6)
    model = core.quantize(settled(Residual()), "hls4ml", x[:1], weight_bits=6, act_bits=6)
    core.ptq.optimize(model, [x], progress=False)
    assert_simulates(model, x)


def test_float_scales_differ_by_noise():
    mean, x = torch.tensor([0.5, 1.0, -0.25]).view(3, 1, 1), torch.randn(16, 3, 6, 6)
    readers = {"a": qnn.QuantIdentity(po2(2)), "b": qnn.QuantIdentity(Int(4, symmetric=False)), "c": qnn.QuantReLU()}
    model = nn.Sequential(
        Lambda(lambda _, x: (x - mean) / 3),
        qnn.QuantConv2d(3, 4, 3, input_quant=fixed(0.11, 5), weight_quant=fixed(1.0), bias=False),
        qnn.QuantReLU(fixed(0.11, 6)),  # the two scales cancel
        qnn.QuantConv2d(4, 4, 3, padding=1, weight_quant=Int(4, per_channel=True)),
        nn.BatchNorm2d(4),
        Lambda(lambda m, x: torch.cat([m.a(x), m.b(x), m.c(x)], 1), **readers),
        nn.Flatten(),
        qnn.QuantLinear(192, 3, weight_quant=Int(4)),
    )
    model[1].weight.data.normal_()
    assert_simulates(calibrated(model, x), x, tolerance=1e-5)


def test_forks_of_an_image_and_of_its_flattened_form():
    def forward(m, x):
        x = m.stem(x)
        flat = m.add(m.left(x), m.right(x)).flatten(1)
        return torch.cat([m.first(flat), -m.second(flat)], 1)

    weights = {"weight_quant": po2(4), "bias": False}
    parts = {"stem": qnn.QuantConv2d(2, 3, 3, input_quant=po2(5), **weights), "add": qnn.QuantEltwiseAdd()}
    parts |= {"left": qnn.QuantIdentity(po2(2)), "right": qnn.QuantReLU(po2(4))}
    parts |= {name: qnn.QuantLinear(48, 3, **weights) for name in ("first", "second")}
    x = rich_in_ties(16, 2, 6, 6)
    assert_simulates(calibrated(Lambda(forward, **parts), x), x)


def test_every_activation_format():
    specs = [fixed(0.25, 3, rounding=rounding) for rounding in ("half_even", "half_up", "floor")]
    specs += [fixed(0.25, 3, narrow=True), fixed(0.25, 3, signed=False, narrow=True), fixed(0.5, 1, signed=False)]
    specs += [Int(3, symmetric=False, scale=Fixed(0.25, zero_point=3)), Binary(scale=Fixed(0.5)), Ternary()]
    layers = [*map(qnn.QuantIdentity, specs), qnn.QuantHardTanh(fixed(0.25, 4), min_val=-0.6, max_val=1.1)]
    layers += [qnn.QuantHardTanh(fixed(0.25, 4), min_val=0.5, max_val=3), qnn.QuantReLU(fixed(0.25, 3, signed=True))]
    model = Lambda(lambda m, x: torch.cat([layer(x) for layer in m.layers], 1), layers=nn.ModuleList(layers))
    assert_simulates(model.eval(), torch.arange(-64, 64).view(-1, 2) / 16)


def test_layers_that_hls4ml_has_no_form_of_its_own_for():
    weights = {"weight_quant": po2(4, per_channel=True, symmetric=False), "bias_quant": IntBias()}
    hand_on = {"return_quant_tensor": True}
    model = nn.Sequential(
        qnn.QuantIdentity(po2(5), **hand_on),
        qnn.QuantConv2d(4, 6, 3, padding=2, dilation=2, groups=2, weight_quant=po2(4), bias=False, **hand_on),
        qnn.ClampQuantAccumulator(8, **hand_on),
        qnn.QuantReLU(po2(4), **hand_on),
        qnn.QuantAvgPool2d(2, output_quant=Trunc(4), **hand_on),
        qnn.QuantConv2d(6, 6, 3, padding=1, groups=6, **weights),
        qnn.QuantIdentity(po2(4), **hand_on),
        qnn.QuantAdaptiveAvgPool2d(1, output_quant=po2(5), **hand_on),
        nn.Flatten(),
        qnn.QuantLinear(6, 3, **weights),
    )
    x = rich_in_ties(16, 4, 8, 8)
    assert_simulates(calibrated(model, x), x)


def test_upsampling_scale_bias_dropout_and_learned_widths():
    by_channel = qnn.QuantScaleBias(3, weight_quant=po2(4, per_channel=True), bias_quant=IntBias())
    by_channel.weight.data, by_channel.bias.data = torch.tensor([1.5, -0.7, 0.0]), torch.randn(3)
    model = nn.Sequential(
        qnn.QuantConv2d(2, 3, 3, input_quant=po2(5), weight_quant=po2(LearnedBits(4)), bias=False),
        qnn.QuantIdentity(po2(LearnedBits(5)), return_quant_tensor=True),
        by_channel,
        *(qnn.QuantReLU(po2(4)), qnn.QuantDropout(), qnn.QuantUpsample(scale_factor=3)),
        qnn.QuantConv2d(3, 2, 2, weight_quant=po2(4), bias=False),
        *(qnn.QuantReLU(po2(4)), nn.Flatten(), qnn.HadamardClassifier(50, 5).as_linear()),
    )
    x = rich_in_ties(16, 2, 4, 4)
    assert_simulates(calibrated(model, x), x, "io_stream")


def test_leaky_relus():
    layers = [qnn.QuantActivation(nn.LeakyReLU(slope), fixed(0.125, 6)) for slope in (0.125, 0.5, 2.0**-7, 1, 2, 0)]
    layers += [nn.LeakyReLU(2.0**-10), qnn.QuantActivation(nn.LeakyReLU(0.25), fixed(0.25, 4, rounding="half_up"))]
    branches = Lambda(lambda m, x: torch.cat([layer(x) for layer in m.layers], 1), layers=nn.ModuleList(layers))
    model = nn.Sequential(qnn.QuantIdentity(fixed(1 / 16)), branches)
    assert_simulates(model.eval(), torch.arange(-128, 128).view(-1, 2) / 16)


@pytest.mark.parametrize("io_type", ["io_parallel", "io_stream"])
def test_a_float_network_on_sequences(io_type):
    model = nn.Sequential(
        *(nn.MaxPool1d(2), nn.Conv1d(2, 3, 3, padding=1), nn.BatchNorm1d(3), nn.LeakyReLU(0.125), nn.AvgPool1d(2)),
        *(nn.AvgPool1d(4, 2, 1), nn.Conv1d(3, 4, 1), Lambda(lambda _, x: F.max_pool1d(F.leaky_relu(x, 0.25), 3))),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )
    x = rich_in_ties(16, 2, 50)
    assert_simulates(calibrated(core.quantize(settled(model), "hls4ml", x[:1]), x), x, io_type)


def test_max_pools_on_sequences_without_a_convolution():
    pools = qnn.QuantMaxPool1d(3, 2), nn.MaxPool1d(2, 1), nn.AdaptiveMaxPool1d(1)
    x = rich_in_ties(16, 3, 11)
    assert_simulates(calibrated(nn.Sequential(qnn.QuantIdentity(po2(6)), *pools), x), x)


def test_a_pooled_sequence_with_two_readers():
    def forward(m, x):
        x = F.max_pool1d(m.first(x), 2)
        return torch.cat([m.conv(x).flatten(1), x.mean(-1)], 1)

    conv, x = qnn.QuantConv1d(3, 2, 3, weight_quant=po2(4), bias=False), rich_in_ties(16, 3, 8)
    assert_simulates(calibrated(Lambda(forward, first=qnn.QuantIdentity(po2(6)), conv=conv), x), x)


def test_the_remedies_for_broadcasting_and_for_a_tensor_read_twice():
    def forward(m, x):
        x = m.stem(x)
        x = m.gated(x * m.spread(m.gate(x.mean((2, 3), keepdim=True))))
        return (x * m.own(x)).flatten(1)

    parts = {"stem": qnn.QuantConv2d(2, 3, 3, bias=False, input_quant=po2(5), weight_quant=po2(4), output_quant=po2(5))}
    parts |= {name: qnn.QuantIdentity(po2(5)) for name in ("gate", "gated", "own")}
    x = rich_in_ties(16, 2, 6, 6)
    assert_simulates(calibrated(Lambda(forward, spread=qnn.QuantUpsample(scale_factor=4), **parts), x), x)


def test_the_remedy_for_branches_of_a_sequence():
    def forward(m, x):
        x = m.stem(x).relu()
        return m.head(F.max_pool2d(torch.cat([x + m.body(x), x], 1), (2, 1)).flatten(1))

    parts = {"stem": nn.Conv2d(2, 3, (3, 1)), "body": nn.Conv2d(3, 3, (3, 1), padding=(1, 0)), "head": nn.Linear(18, 2)}
    x = rich_in_ties(16, 2, 8).unsqueeze(-1)
    assert_simulates(calibrated(core.quantize(Lambda(forward, **parts).eval(), "hls4ml", x[:1]), x), x)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", 1))))
def test_random_networks(seed):
    assert_simulates(*random_network(seed, fixed_point=True))


def test_wrap_around_is_equal_bit_for_bit():
    def wrapping(bits, scale, **options):
        return fixed(scale, bits, overflow="wrap", **options)

    model = nn.Sequential(
        qnn.QuantConv2d(2, 3, 3, input_quant=wrapping(4, 0.25), weight_quant=wrapping(3, 1 / 32), bias=False),
        qnn.QuantReLU(wrapping(3, 1 / 32, rounding="floor")),
        nn.Flatten(),
        qnn.QuantLinear(12, 4, weight_quant=po2(4), bias=False, output_quant=wrapping(4, 1 / 128, rounding="half_up")),
    ).eval()
    x = rich_in_ties(32, 2, 4, 4) * 4
    assert (x.abs() > 2).any()
    assert_simulates(model, x)
