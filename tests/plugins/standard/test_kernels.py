"""Which layers ONNX Runtime runs on integers, and that those it does not are still right."""

import pytest
import torch
from models import Lambda, calibrated, fixed, images, po2
from runtime import integer_kernels, run_file
from torch import nn

import core
from core.nn import QuantAvgPool2d, QuantConv2d, QuantEltwiseAdd, QuantIdentity, QuantLinear, QuantReLU, QuantTanh
from core.quant import Binary, Fixed, Int, IntBias


def conv(**options):
    return QuantConv2d(
        2, 4, 3, **{"input_quant": po2(), "weight_quant": po2(pair_limit=128), "bias_quant": IntBias(), **options}
    )


def linear(**options):
    return QuantLinear(
        6, 4, **{"input_quant": po2(), "weight_quant": po2(pair_limit=128), "bias_quant": IntBias(), **options}
    )


def exported(*layers):
    model, x = calibrated(nn.Sequential(*layers), images(32)), images(200)
    artifact = core.export(model, "standard")
    return artifact, run_file(artifact.model, x)[0], model(x).detach()


FUSED = {
    "signed_relu": lambda: [conv(), QuantReLU(po2(4, signed=True))],
    "float_relu_and_pool_first": lambda: [conv(), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), QuantIdentity(po2())],
    "bias_on_a_coarser_grid": lambda: [conv(bias_quant=po2(4), output_quant=po2())],
    "binary_input_and_weights": lambda: [
        conv(input_quant=Binary(), weight_quant=Binary(power_of_two=True), output_quant=po2())
    ],
    "padded_and_upsampled_input": lambda: [
        QuantIdentity(po2(), return_quant_tensor=True),
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Upsample(scale_factor=2),
        conv(input_quant=None, output_quant=po2()),
    ],
    "linear_of_rank_4": lambda: [linear(), QuantReLU(po2(4))],
    "linear_before_a_float_relu": lambda: [nn.Flatten(0, 2), linear(), nn.ReLU(), QuantIdentity(po2(rounding="floor"))],
    "linear_with_a_zero_point_for_each_channel": lambda: [linear(weight_quant=po2(symmetric=False, per_channel=True))],
}


@pytest.mark.parametrize("name", FUSED)
def test_integer_kernels(name):
    artifact, found, expected = exported(*FUSED[name]())
    assert integer_kernels(artifact.model) == 1
    assert ["as uint8" in each.message for each in artifact.report.problems] == [True] * ("zero_point" in name)
    assert torch.equal(found, expected)


def uneven_zero_points():
    layer = conv(weight_quant=po2(symmetric=False, per_channel=True), output_quant=po2())
    layer.weight.data[0] = torch.linspace(0, 1.9, 18).view(2, 3, 3)
    return [layer]


FLOAT = {
    "float_bias": (lambda: [conv(bias_quant=None), QuantReLU(po2())], "IntBias"),
    "batch_norm": (lambda: [conv(), nn.BatchNorm2d(4), QuantReLU(po2())], "batch norm"),
    "tanh": (lambda: [conv(), QuantTanh(po2())], "output_quant"),
    "floor": (lambda: [conv(), QuantReLU(po2(rounding="floor"))], "half_even"),
    "wide_weights": (lambda: [linear(weight_quant=po2(12), output_quant=po2())], "8 bits or fewer"),
    "wide_input": (lambda: [linear(input_quant=po2(12), output_quant=po2())], "8 bits or fewer"),
    "float_input": (lambda: [linear(input_quant=None, bias_quant=None)], "input_quant"),
    "float_weights": (lambda: [conv(weight_quant=None, bias_quant=None, output_quant=po2())], "weight_quant"),
    "input_per_channel": (lambda: [linear(input_quant=po2(per_channel=True), bias=False)], "per_channel=False"),
    "uneven_zero_points": (uneven_zero_points, "symmetric=True"),
}


@pytest.mark.parametrize("name", FLOAT)
def test_other_layers_are_right_and_warned_of(name):
    build, remedy = FLOAT[name]
    artifact, found, expected = exported(*build())
    (problem,) = artifact.report.problems
    assert (integer_kernels(artifact.model), problem.layer, problem.severity) == (0, "0", "warning")
    assert remedy in problem.remedy
    assert (~torch.isclose(found, expected, atol=1e-5)).float().mean() < 1e-3


def test_check_gives_the_same_warning_before_training():
    report = core.check(nn.Sequential(conv(bias_quant=None), QuantReLU()), "standard", images(1))
    assert report.ok
    assert [(problem.layer, "IntBias" in problem.remedy) for problem in report.problems] == [("0", True)]


def test_sums_that_would_overflow_32_bits_stay_in_float(monkeypatch):
    # One thread rounds 70,000 equal terms all one way, further than verification allows.
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "2")
    layer = QuantLinear(70_000, 1, bias=False, input_quant=fixed(1.0, signed=False), weight_quant=fixed(1.0))
    layer.weight.data.fill_(127)
    x = torch.full((1, 70_000), 255.0)
    artifact = core.export(layer, "standard", x)
    assert "overflow" in artifact.report.problems[0].message
    assert run_file(artifact.model, x)[0].item() == pytest.approx(70_000 * 127 * 255, rel=1e-3)


def odd_zero_point(scale):
    return Int(8, symmetric=False, scale=Fixed(scale, zero_point=101))


# A default session would rewrite each of these into something else.
TRAPS = {
    "two_quantizers_in_a_row": lambda: [QuantIdentity(fixed(1 / 8)), QuantIdentity(fixed(1 / 32))],
    "float_convolution": lambda: [QuantIdentity(po2()), nn.Conv2d(2, 4, 3), nn.ReLU(), QuantIdentity(po2())],
    "float_linear": lambda: [QuantIdentity(po2()), nn.Flatten(), nn.Linear(72, 8), QuantIdentity(po2())],
    "softmax": lambda: [QuantIdentity(po2()), nn.Softmax(-1), QuantIdentity(fixed(0.003, signed=False))],
    "odd_zero_point_after_add": lambda: [
        Lambda(
            lambda m, x: m.add(x, x.flip(-1)),
            add=QuantEltwiseAdd(input_quant=fixed(1 / 16), output_quant=odd_zero_point(1 / 8)),
        )
    ],
    "add_of_far_apart_scales": lambda: [
        Lambda(
            lambda m, x: m.add(m.coarse(30 * x), m.fine(x.flip(-1) / 2**15)),
            coarse=QuantIdentity(fixed(1.0)),
            fine=QuantIdentity(fixed(2**-16)),
            add=QuantEltwiseAdd(output_quant=fixed(2.0)),
        )
    ],
    "odd_zero_point_after_pool": lambda: [
        QuantAvgPool2d(2, input_quant=fixed(1 / 16), output_quant=odd_zero_point(1 / 16))
    ],
    "weights_times_a_float_input": lambda: [Lambda(lambda m, x: x @ m.fc.quant_weight().T, fc=QuantLinear(6, 4))],
}


@pytest.mark.parametrize("name", TRAPS)
def test_inexact_fusions_are_fenced_off(name):
    _, found, expected = exported(*TRAPS[name]())
    assert (~torch.isclose(found, expected, atol=1e-5)).float().mean() < 1e-3
