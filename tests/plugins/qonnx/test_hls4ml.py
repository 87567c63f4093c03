"""What `check` says for hls4ml. tests/consumers/hls4ml runs the files in hls4ml itself."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, apply, calibrated, images, po2
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.util.cleanup import cleanup_model
from qonnx_runtime import assert_computes, attributes, nodes
from runtime import initializers, operators
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Fixed, Int, IntBias, Trunc
from core_plugin_qonnx import HLS4MLManager, export_hls4ml_onnx


def conv(**options):
    return qnn.QuantConv2d(2, 2, 3, weight_quant=po2(4), **options)


def quant(**options):
    return qnn.QuantIdentity(po2(4, **options))


def with_layer(layer, function):
    return Lambda(lambda m, x: function(m.layer, x), layer=layer)


def pooled(x):
    return x.mean((2, 3), keepdim=True)


def sequence(*layers):
    return [nn.Flatten(2), *layers]


def column(*layers):
    return [apply(lambda x: x.flatten(2).unsqueeze(-1)), *layers]


LINEAR, SPREAD = qnn.QuantLinear(6, 2, weight_quant=po2(4)), qnn.QuantUpsample(scale_factor=6)
HALVED, DOUBLED = apply(lambda x: x.div(2, rounding_mode="floor")), qnn.QuantUpsample(scale_factor=2)
FLOOR = Int(8, scale=Fixed(1), rounding="floor")
SUM, CAT = apply(lambda x: x + x.relu()), apply(lambda x: torch.cat([x.relu(), x], 1))

# The layers, the one that is refused, words of the cause and of the remedy, and the layers once that is followed.
REFUSED = [
    ([quant(rounding="half_away")], "1", "half_away", "half_even", [quant(rounding="half_even")]),
    ([quant(rounding="ceil")], "1", "ceil", "floor", [quant(rounding="floor")]),
    ([qnn.QuantIdentity(po2(4, per_channel=True), channels=2)], "1", "each channel", "per_channel=False", [quant()]),
    ([qnn.QuantSigmoid(po2(4))], "1", "table", "QuantReLU", [qnn.QuantReLU(po2(4))]),
    ([nn.Softmax(1)], "1", "table", "outside the model", []),
    ([nn.GELU()], "1", "no such activation", "nn.LeakyReLU(0.125)", [nn.LeakyReLU(0.125)]),
    ([nn.LeakyReLU()], "1", "slope 0.01", "negative_slope=0.0078125", [nn.LeakyReLU(0.0078125)]),
    ([apply(lambda x: F.leaky_relu(x, -0.5))], "1.leaky_relu", "slope -0.5", "=0.125", [nn.LeakyReLU(0.125)]),
    ([nn.Conv2d(2, 2, 1)], "1", "not quantized", "weight_quant", [conv()]),
    ([nn.ReLU6()], "1", "Clip", "QuantHardTanh", [qnn.QuantHardTanh(po2(4), min_val=0, max_val=6)]),
    ([nn.LayerNorm(6)], "1", "each sample", "BatchNorm2d", [nn.BatchNorm2d(2)]),
    ([nn.LocalResponseNorm(1)], "1", "no handler", "supports", []),
    ([nn.ZeroPad2d(1), conv()], "1", "pads only", "`padding`", [conv(padding=1)]),
    ([conv(padding=1, padding_mode="reflect")], "1", "reflect", "zeros", [conv(padding=1, padding_mode="zeros")]),
    ([LINEAR], "1", "shape", "kernel_size=1", [qnn.QuantConv2d(2, 2, kernel_size=1, weight_quant=po2(4))]),
    ([qnn.QuantConvTranspose2d(2, 2, 2, 2)], "1", "transposed", "QuantUpsample", [DOUBLED, conv()]),
    ([nn.PixelShuffle(1)], "1", "pixel shuffle", "QuantUpsample", [DOUBLED, conv()]),
    (sequence(DOUBLED), "2", "square images", "end the model", sequence()),
    ([nn.MaxPool2d(3, padding=1)], "1", "padding", "padding=0", [nn.MaxPool2d(3)]),
    (sequence(nn.MaxPool1d(5, ceil_mode=True)), "2", "no padding", "ceil_mode", sequence(nn.MaxPool1d(5))),
    (sequence(nn.MaxPool2d(2)), "2", "(1, 2, 36)", "4 dimensions", column(nn.MaxPool2d((2, 1)))),
    (sequence(SUM), "2.add", "two sequences", "width 1", column(SUM)),
    (sequence(nn.BatchNorm1d(2), CAT), "2", "several layers", "width 1", column(nn.BatchNorm2d(2), CAT)),
    (
        sequence(quant(), apply(lambda x: torch.cat([F.max_pool1d(x, 2), x], 2))),
        *("2", "several layers", "width 1"),
        column(quant(), apply(lambda x: torch.cat([F.max_pool2d(x, (2, 1)), x], 2))),
    ),
    ([nn.AvgPool2d(3, 3, 1, count_include_pad=False)], "1", "divisor", "count_include_pad", [nn.AvgPool2d(3, 3, 1)]),
    (sequence(nn.AvgPool1d(5, ceil_mode=True)), "2", "differ in size", "ceil_mode", sequence(nn.AvgPool1d(5))),
    (sequence(nn.AdaptiveAvgPool1d(5)), "2", "overlap", "output_size", sequence(nn.AdaptiveAvgPool1d(9))),
    ([apply(lambda x: x.mean(1))], "1.mean", "within a channel", "1x1", [qnn.QuantConv2d(2, 1, 1, weight_quant=po2())]),
    ([nn.BatchNorm2d(2, track_running_stats=False)], "1", "each batch", "track_running_stats", [nn.BatchNorm2d(2)]),
    (
        [conv(padding=1), apply(lambda x: x + pooled(x))],
        *("2.add", "broadcasts", "QuantUpsample"),
        [conv(padding=1), with_layer(SPREAD, lambda layer, x: x + layer(pooled(x)))],
    ),
    (
        [apply(lambda x: x * x), nn.ReLU()],
        *("1.mul", "twice", "QuantIdentity"),
        [with_layer(quant(), lambda layer, x: x * layer(x)), nn.ReLU()],
    ),
    ([apply(lambda x: x / x.relu())], "1.div", "constant", "outside the model", [apply(lambda x: (x, x.relu()))]),
    ([HALVED], "1.div", "rounding_mode", "floor", [apply(lambda x: x / 2), qnn.QuantIdentity(FLOOR)]),
    ([apply(lambda x: torch.cat([x, torch.ones(len(x), 1, 6, 6)], 1))], "1.cat", "no constant", "bias", []),
    (
        [apply(lambda x: x * torch.arange(6.0))],
        *("1.mul", "within a channel", "each channel"),
        [apply(lambda x: x * torch.arange(2.0).view(2, 1, 1))],
    ),
]


@pytest.mark.parametrize(("layers", "name", "cause", "remedy", "followed"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_layer_and_a_remedy_that_works(layers, name, cause, remedy, followed):
    def errors(layers):
        model, rehearse = nn.Sequential(qnn.QuantIdentity(po2()), *layers), cause in ("several layers", "twice")
        problems = core.check(model, "hls4ml", images(), rehearse=rehearse).problems
        return [problem for problem in problems if problem.severity == "error"]

    (problem,) = errors(layers)
    assert problem.layer == name
    assert cause in problem.message
    assert remedy in problem.remedy
    assert errors(followed) == []


def test_a_refused_function_of_constants_is_computed_beforehand():
    model = nn.Sequential(quant(), with_layer(nn.Embedding(1, 1), lambda layer, x: x + F.gelu(layer.weight)))
    assert_computes(core.export(calibrated(model, images()), "hls4ml").model, model, images(1))


def test_a_sequence_is_pooled_without_moving_data():
    model = nn.Sequential(
        qnn.QuantConv1d(2, 3, 3, input_quant=po2(4), weight_quant=po2(4), bias=False),
        *(qnn.QuantActivation(nn.LeakyReLU(0.125), po2(4)), nn.MaxPool1d(2), nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(2)),
        *(nn.Flatten(), qnn.QuantLinear(6, 2, weight_quant=po2(4), bias=False)),
    )
    x = torch.randn(4, 2, 18)
    artifact = core.export(calibrated(model, x), "hls4ml", x[:1])
    assert_computes(artifact.model, model, x)
    assert [attributes(node)["kernel_shape"] for node in nodes(artifact.model, "MaxPool")] == [[1, 2], [1, 2]]
    assert [each.layer for each in artifact.report.problems if "rename_tensor" in each.remedy] == ["2", "4"]
    with warnings.catch_warnings(action="ignore"):
        converted = cleanup_model(ModelWrapper(artifact.model)).transform(ConvertToChannelsLastAndClean(True))
    assert not converted.get_nodes_by_op_type("Transpose")


def test_the_file_avoids_every_form_that_hls4ml_gets_wrong():
    hand_on = {"return_quant_tensor": True}
    model = nn.Sequential(
        qnn.QuantIdentity(po2(4, symmetric=False, rounding="half_up"), **hand_on),
        qnn.QuantConv2d(2, 4, 2, dilation=2, groups=2, weight_quant=po2(4, per_channel=True), bias_quant=IntBias()),
        qnn.QuantHardTanh(po2(3, signed=False, narrow=True), min_val=0, max_val=1, **hand_on),
        qnn.QuantAdaptiveAvgPool2d(1, output_quant=Trunc(3)),
        nn.Flatten(),
        qnn.QuantIdentity(Binary()),
        qnn.QuantLinear(4, 3, weight_quant=Binary(power_of_two=True), bias=False),
    )
    x = images()
    artifact = export_hls4ml_onnx(calibrated(model, x), input_t=x)
    proto, stored = artifact.model, initializers(artifact.model)
    assert core.targets()["hls4ml"] is HLS4MLManager
    assert artifact.report.problems == ()
    assert set(operators(proto)) == {"Quant", "Add", "Conv", "Reshape", "MatMul"}
    for node in nodes(proto, "Quant"):
        scale, zero_point, bits = (stored[name] for name in node.input[1:])
        given = attributes(node)
        assert (scale.shape, zero_point, torch.frexp(torch.tensor(scale)).mantissa) == ((), 0, 0.5)
        assert given["rounding_mode"] in ("ROUND", "FLOOR")
        assert bits > 1 if given["signed"] else not given["narrow"]
    assert [(attributes(node)["dilations"], attributes(node)["group"]) for node in nodes(proto, "Conv")] == [
        ([1, 1], 1),
        ([1, 1], 4),
    ]
    assert_computes(proto, model, x)


def test_what_may_differ_by_noise_is_a_warning():
    layers = [qnn.QuantIdentity(Int(4)), qnn.QuantConv2d(2, 2, 1), qnn.QuantAvgPool2d(3), nn.MaxPool2d(2, 1)]
    report = core.check(nn.Sequential(*layers), "hls4ml", images())
    assert report.ok
    assert [problem.layer for problem in report.problems] == ["0", "1", "2", "3"]
