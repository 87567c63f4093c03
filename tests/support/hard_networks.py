"""Takes a float model to each target's file, and runs that file as its user would."""

import re

import pytest
import torch
from float_networks import settled
from models import Lambda, calibrated, images, sqnr, varying
from qonnx_runtime import run_qonnx
from runtime import run_file
from torch import nn
from torch.utils._pytree import tree_leaves

import core
from core_plugin_dpuv2 import simulate

TARGETS = ("standard", "finn", "qonnx", "hls4ml", "dpuv1", "dpuv2")
DPUS = ("dpuv1", "dpuv2")
KEEP_NORMS = ("finn", "qonnx")
FLOAT_SCALES = ("standard", "qonnx")

QUICK = ("standard", "finn", "dpuv2")
each_target = pytest.mark.parametrize(
    "target", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in TARGETS]
)


def conv(inputs=2, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **options)


def scaled(layer, gain):
    for parameter in layer.parameters():
        parameter.data *= gain
    return layer


def network(function, **layers):
    return settled(Lambda(function, **layers))


def small_cnn(norm=True):
    """A network for `images` that every target takes."""
    model = nn.Sequential()
    model.conv, model.norm, model.act = conv(), nn.BatchNorm2d(4) if norm else nn.Identity(), nn.ReLU()
    model.flat, model.head = nn.Flatten(), nn.Linear(64, 3)
    return settled(model)


def quantized(model, target, *inputs, **options):
    """Calibrated on `inputs`, and in eval mode."""
    return calibrated(core.quantize(model, target, tuple(x[:1] for x in inputs), **options), *inputs)


def outputs_of(file, target, *inputs):
    """From the file alone: in ONNX Runtime, in qonnx, or in the DPU's simulator."""
    if target == "standard":
        return run_file(file, *inputs)
    if target in DPUS:
        found = simulate(file, *inputs)
        return [torch.tensor(found[value.name]) for value in file.graph.output]
    return run_qonnx(file, *inputs)


def assert_same(found, expected, exact=True):
    """With float scales, noise may move the odd code by a step, which changes few outputs and those only a little."""
    for y, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert y.shape == wanted.shape
        assert wanted.isfinite().all()
        assert varying(wanted).any(), "a constant output proves nothing"
        if exact:
            torch.testing.assert_close(y, wanted, rtol=0, atol=0)
        else:
            assert ((y - wanted).abs() > 1e-5 * wanted.abs().max()).float().mean() < 0.05
            assert sqnr(varying(y), varying(wanted)) > 45


def assert_close_to_float(found, expected, decibels=25):
    """8-bit layers stay above 25 dB, and a wrong structure falls far below."""
    for y, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert y.shape == wanted.shape
        assert min(sqnr(y, wanted), sqnr(varying(y), varying(wanted))) > decibels


def assert_exports(model, target, *inputs, exact=None):
    """Returns the file, once it is seen to compute `model` on `inputs`."""
    file = core.export(model, target, tuple(x[:1] for x in inputs)).model
    with torch.no_grad():
        expected = model(*inputs)
    assert_same(outputs_of(file, target, *inputs), expected, target not in FLOAT_SCALES if exact is None else exact)
    return file


def assert_right(model, target, decibels=25, **options):
    """Returns the quantized model and its file, once the first follows the float model and the second the first."""
    x = images(32)
    result = quantized(model, target, x, **options)
    assert_close_to_float(result(x), model(x), decibels)
    return result, assert_exports(result, target, images(8))


def assert_names(error, layer, cause):
    """`error` is a CoreError or a Problem."""
    text = error.cause if isinstance(error, core.CoreError) else error.message
    assert error.layer == layer
    assert re.search(cause, text), text
    assert error.remedy.splitlines()[0].strip()


def assert_export_refused(model, target, layer, cause):
    report = core.check(model, target)
    assert not report.ok
    assert_names(report.problems[0], layer, cause)
    with pytest.raises(core.UnsupportedError) as caught:
        core.export(model, target)
    assert_names(caught.value, layer, cause)


def assert_refused(model, target, layer, cause, **options):
    """By each of the three verbs. Returns the model that `check=False` gives."""
    x = images(32)
    with pytest.raises(core.UnsupportedError) as caught:
        core.quantize(model, target, x[:1], **options)
    assert_names(caught.value, layer, cause)
    result = quantized(model, target, x, check=False, **options)
    assert_export_refused(result, target, layer, cause)
    assert_close_to_float(result(x), model(x), 15)
    return result
