import copy

import pytest
import torch
from models import Lambda, calibrated, cnn, images, po2
from qonnx_runtime import attributes, context, nodes
from torch import nn

import core
from core import nn as qnn
from core.backend.onnx import ONNXDebugHook, enable_debug
from core.quant import IntBias, Trunc


def network():
    hand_on = {"return_quant_tensor": True}
    weights = {"weight_quant": po2(4), "bias_quant": IntBias()}
    norm = nn.BatchNorm2d(4, eps=1e-12)  # halves or negates, which float32 does exactly
    norm.weight.data = torch.tensor([0.5, -1.0, -0.5, 1.0])
    add = Lambda(
        lambda m, x: m.add(m.conv(x), x),
        conv=qnn.QuantConv2d(4, 4, 1, **weights),
        add=qnn.QuantEltwiseAdd(input_quant=po2(5), **hand_on),
    )
    return nn.Sequential(
        qnn.QuantConv2d(2, 4, 3, input_quant=po2(6), output_quant=po2(7), **weights),
        *(norm, qnn.QuantMaxPool2d(2, 1), qnn.QuantReLU(po2(4), **hand_on), add),
        *(qnn.QuantAvgPool2d(2, output_quant=Trunc(4), **hand_on), nn.Flatten(), qnn.QuantLinear(4, 3, **weights)),
    )


@pytest.mark.parametrize("target", ["finn", "qonnx", "hls4ml"])
def test_the_recorded_values_are_the_marked_tensors(target):
    model, x = calibrated(network(), images()), images(1)
    hook = enable_debug(model)
    model(x)
    recorded = dict(hook.values)
    artifact = core.export(model, target, images())
    assert all(hook.values[name] is value for name, value in recorded.items())  # the export works on a copy
    layers = ["0", "2", "3", "4.conv", "4.add", "5", "7"]
    names = sorted(f"{layer}.{side}" for layer in layers for side in ("input", "output"))
    markers = [attributes(node)["export_debug_name"] for node in nodes(artifact.model, "DebugMarker")]
    assert sorted(markers) == sorted(recorded) == names
    found = context(artifact.model, x)
    for name in names:
        torch.testing.assert_close(torch.tensor(found[name]), recorded[name], rtol=0, atol=0, msg=name)
    assert any("debugging is on" in problem.message for problem in artifact.report.problems)


def test_turned_off_it_leaves_no_trace():
    model = calibrated(cnn(), images())
    before = core.export(model, "finn", verify=False).model
    hook = enable_debug(model)
    enable_debug(model, inp=False, out=False)
    model(images())
    assert hook.values == {}
    assert nodes(before, "DebugMarker") == []
    assert core.export(model, "finn", verify=False).model == before


def test_options_choose_what_is_recorded():
    model, hook = calibrated(cnn(), images()), ONNXDebugHook()
    assert (
        enable_debug(model, hook, inp=False, filter_fn=lambda layer: isinstance(layer, nn.Flatten | nn.Linear)) is hook
    )
    y = model(images())
    assert list(hook.values) == ["flat.output", "head.output"]
    assert torch.equal(hook.values["head.output"], y)
    enable_debug(model, hook, filter_fn=lambda layer: True)
    model(images())
    assert not [name for name in hook.values if "_quant" in name]
    hook.clear()
    assert hook.values == {}
    assert torch.equal(copy.deepcopy(model)(torch.zeros(1, 2, 6, 6)), model(torch.zeros(1, 2, 6, 6)))


def test_a_file_that_takes_integers_cannot_mark_its_input():
    model = calibrated(cnn(), images())
    enable_debug(model)
    with pytest.raises(core.UnsupportedError, match="without `integer_input`"):
        core.export(model, "finn", integer_input=True)


def test_a_target_without_markers_says_so():
    model = calibrated(cnn(), images())
    enable_debug(model)
    artifact = core.export(model, "standard")
    assert nodes(artifact.model, "DebugMarker") == []
    assert any("writes no DebugMarker" in problem.message for problem in artifact.report.problems)


@pytest.mark.parametrize("options", [{"hook": {}}, {"filter_fn": "conv"}, {"filter_fn": lambda layer: False}])
def test_bad_options_raise(options):
    with pytest.raises(core.ConfigError, match=next(iter(options))):
        enable_debug(cnn(), **options)
