"""Transposed convolutions, QuantScaleBias, upsampling, dropout and HadamardClassifier, in the files that take them."""

import pytest
import torch
from models import Lambda
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Int, IntBias

GENERAL = ["standard", "qonnx"]


def exact(bits, **options):
    return Int(bits, power_of_two=True, **options)


def rounding(bits=5):
    return qnn.QuantIdentity(exact(bits), return_quant_tensor=True)


def in_file(model, target, shape):
    """The file's outputs on new data, and the model's."""
    x, unseen = torch.randn(2, 16, *shape)
    core.calibrate(model.eval(), [x], progress=False)
    artifact = core.export(model, target, x[:2], verify=False)
    return torch.as_tensor(artifact.run(unseen)), model(unseen).detach(), artifact


class Sized(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, output_size=(x.shape[2] * 2, x.shape[3] * 2 - 1))


@pytest.mark.parametrize("target", GENERAL)
def test_transposed_convolutions_are_exact(target):
    by_channel = {"weight_quant": exact(4, per_channel=True), "bias_quant": IntBias()}
    model = nn.Sequential(
        rounding(),
        qnn.QuantConvTranspose2d(2, 4, (3, 2), (2, 1), (1, 0), (1, 0), dilation=(1, 2), **by_channel),
        rounding(),
        Sized(qnn.QuantConvTranspose2d(4, 6, 3, 2, 1, groups=2, **by_channel)),
        rounding(),
        qnn.QuantConvTranspose2d(6, 6, 2, groups=6, **by_channel),
        rounding(),
        nn.Flatten(2),
        qnn.QuantConvTranspose1d(6, 2, 2, 3, 0, 2, bias=False, dilation=3, weight_quant=Binary(power_of_two=True)),
    )
    got, expected, artifact = in_file(model, target, (2, 2, 2))
    assert torch.equal(got, expected)
    assert [node.op_type for node in artifact.model.graph.node].count("ConvTranspose") == 4


@pytest.mark.parametrize("target", GENERAL)
def test_an_output_padding_that_reaches_the_stride_is_refused(target):
    model = nn.Sequential(rounding(), qnn.QuantConvTranspose1d(2, 2, 2, output_padding=2, dilation=3))
    problem = core.check(model, target, torch.randn(1, 2, 4)).problems[0]
    assert (problem.layer, problem.severity) == ("1", "error")
    assert "output padding [2] is not below its stride [1]" in problem.message


@pytest.mark.parametrize("target", [*GENERAL, "finn", "hls4ml"])
def test_scale_bias_and_dropout_are_exact(target):
    layers = [
        qnn.QuantScaleBias(4, weight_quant=exact(4, per_channel=each), bias_quant=IntBias()) for each in (True, False)
    ]
    for layer in layers:
        layer.weight.data = torch.tensor([1.5, -0.7, 0.0, 0.4])
        layer.bias.data.normal_()
    model = nn.Sequential(
        *(rounding(), layers[0], qnn.QuantReLU(exact(4)), qnn.QuantDropout()),
        *(qnn.QuantConv2d(4, 4, 3, bias=False, weight_quant=exact(4)), nn.Flatten(), rounding(), layers[1]),
    )
    got, expected, _ = in_file(model, target, (4, 3, 3))
    assert torch.equal(got, expected)


class Resizes(nn.Module):
    def __init__(self, *options):
        super().__init__()
        self.first, self.layers = rounding(), nn.ModuleList(qnn.QuantUpsample(**each) for each in options)

    def forward(self, x):
        x = self.first(x)
        return torch.cat([layer(x).flatten(1) for layer in self.layers], 1)


@pytest.mark.parametrize("target", GENERAL)
def test_each_way_of_upsampling(target):
    sizes = {"scale_factor": 2}, {"scale_factor": (1.7, 2.5)}, {"size": (9, 14)}, {"size": (2, 3)}
    modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")]
    modes += [{"mode": "bilinear", "align_corners": True}]
    got, expected, _ = in_file(Resizes(*[size | mode for size in sizes for mode in modes]), target, (2, 3, 6))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


class Doubled(nn.Upsample):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("target", GENERAL)
def test_nearest_pixels_on_a_border_are_those_that_torch_picks(target):
    model = Resizes({"size": (32, 46)}, {"size": (16, 14 * 41)}, {"size": (21, 7), "mode": "nearest-exact"})
    model.layers.extend([nn.Upsample(32), Doubled(46), Lambda(lambda _, x: nn.functional.interpolate(x, (16, 32)))])
    model.layers.append(nn.Upsample(scale_factor=(2, 3)))
    got, expected, artifact = in_file(model, target, (1, 14, 14))
    assert torch.equal(got, expected)
    assert [node.op_type for node in artifact.model.graph.node].count("Resize") == 1


@pytest.mark.parametrize("target", GENERAL)
def test_the_hadamard_classifier(target):
    model = nn.Sequential(qnn.QuantReLU(exact(4)), qnn.HadamardClassifier(3, 4))
    model[1].scale.data.fill_(1.7)
    got, expected, _ = in_file(model, target, (3,))
    assert not expected.any(1).all()
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("target", ["finn", "hls4ml"])
def test_its_linear_layer_is_the_remedy_elsewhere(target):
    model = nn.Sequential(qnn.QuantReLU(exact(4)), qnn.HadamardClassifier(6, 4))
    (problem,) = core.check(model, target, torch.randn(2, 6)).problems
    assert "as_linear()" in problem.remedy
    model[1] = model[1].as_linear()
    assert torch.equal(*in_file(model, target, (6,))[:2])


@pytest.mark.parametrize(
    ("options", "width", "convolutions", "cause"),
    [
        ({"scale_factor": 1.5}, 4, 1, "only by repeating"),
        ({"scale_factor": (2, 3)}, 4, 1, "only by repeating"),
        ({"size": 8, "mode": "bilinear"}, 4, 1, "only by repeating"),
        ({"scale_factor": 2}, 5, 1, "must be square"),
        ({"scale_factor": 2}, 4, 0, "without a convolution"),
    ],
)
def test_hls4ml_refuses_upsampling_that_it_would_get_wrong(options, width, convolutions, cause):
    after = [qnn.QuantConv2d(2, 2, 1, bias=False, input_quant=exact(4), weight_quant=exact(4))] * convolutions
    model = nn.Sequential(rounding(), qnn.QuantUpsample(**options), *after)
    report = core.check(model, "hls4ml", torch.randn(1, 2, 4, width))
    assert [(each.layer, cause in each.message) for each in report.problems] == [("1", True)]
