"""What `check` says for hls4ml. tests/consumers/hls4ml runs the files in hls4ml itself."""

import pytest
import torch
from models import apply, calibrated, images, po2
from qonnx_runtime import assert_computes, attributes, nodes
from runtime import initializers, operators
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Int, IntBias, Trunc
from core_plugin_qonnx import HLS4MLManager, export_hls4ml_onnx


def conv(**options):
    return qnn.QuantConv2d(2, 2, 3, weight_quant=po2(4), **options)


REFUSED = [
    ([qnn.QuantIdentity(po2(4, rounding="half_away"))], "1", "half_away", "half_even"),
    ([qnn.QuantIdentity(po2(4, rounding="ceil"))], "1", "ceil", "floor"),
    ([qnn.QuantIdentity(po2(4, per_channel=True), channels=2)], "1", "each channel", "per_channel=False"),
    ([qnn.QuantSigmoid(po2(4))], "1", "table", "QuantReLU"),
    ([nn.Softmax(1)], "1", "table", "outside the model"),
    ([nn.Conv2d(2, 2, 1)], "1", "not quantized", "weight_quant"),
    ([nn.ReLU6()], "1", "Clip", "QuantHardTanh"),
    ([nn.LayerNorm(6)], "1", "no handler", "supports"),
    ([conv(padding=1, padding_mode="reflect")], "1", "reflect", "zeros"),
    ([qnn.QuantLinear(6, 2)], "1", "shape", "2 dimensions"),
    ([nn.MaxPool2d(3, padding=1)], "1", "padding", "padding=0"),
    ([nn.Flatten(2), nn.MaxPool1d(2)], "2", "images", "width 1"),
    ([nn.Flatten(2), apply(lambda x: x + x.relu())], "2.add", "two sequences", "width 1"),
    (
        [nn.Flatten(2), nn.BatchNorm1d(2), apply(lambda x: torch.cat([x.relu(), x], 1))],
        "2",
        "several layers",
        "width 1",
    ),
    ([nn.AvgPool2d(3, padding=1, count_include_pad=False)], "1", "differ in size", "count_include_pad"),
    ([nn.BatchNorm2d(2, track_running_stats=False)], "1", "each batch", "track_running_stats"),
    ([apply(lambda x: x + x.mean((2, 3), keepdim=True))], "1.add", "broadcasts", "one shape"),
    ([apply(lambda x: x * x), nn.ReLU()], "1.mul", "twice", "constant"),
    ([apply(lambda x: x / x)], "1.div", "constant", "quantizer"),
    ([apply(lambda x: x * torch.arange(6.0))], "1.mul", "within a channel", "each channel"),
]


@pytest.mark.parametrize(("layers", "name", "cause", "remedy"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_layer_and_the_remedy(layers, name, cause, remedy):
    report = core.check(nn.Sequential(qnn.QuantIdentity(po2()), *layers), "hls4ml", images())
    (problem,) = [problem for problem in report.problems if problem.severity == "error"]
    assert problem.layer == name
    assert cause in problem.message
    assert remedy in problem.remedy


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
