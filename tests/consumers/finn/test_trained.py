"""Trained networks through FINN's front end, to specialised layers and a resource estimate."""

import json

import numpy as np
import pytest
import torch
from finn_flow import build
from models import apply, calibrated, po2
from torch import nn
from trained_networks import trained

import core
from core.nn import QuantConv2d, QuantLinear
from core.quant import IntBias

NETWORKS = [("mlp", 1), ("mlp", 2), ("cnn", 1), ("cnn", 2), ("cnn", 4), ("depthwise", 4), ("residual", 4)]
SAMPLES = 8


def assert_in_hardware(design, model):
    assert design.count("MVAU", "VVAU") == sum(isinstance(each, QuantConv2d | QuantLinear) for each in model.modules())
    assert design.resources["LUT"] > 0


@pytest.mark.parametrize(("kind", "bits"), NETWORKS)
def test_no_sample_differs_at_any_stage(kind, bits):
    model, x = trained(kind, bits)
    x, artifact = x[:SAMPLES], core.export(model, "finn", x[:1])
    assert ((x * 8) % 1 == 0.5).float().mean() > 0.1  # ties
    design = build(artifact, x)
    assert_in_hardware(design, model)
    assert design.software in (["Flatten"], ["Transpose"])
    assert ("XnorPopcountMatMul" in design.streamlined) == (bits == 1)
    design.assert_gives(model(x))


@pytest.mark.parametrize(("kind", "bits"), NETWORKS)
def test_float_scales_give_the_same_labels(kind, bits):
    model, x = trained(kind, bits, power_of_two=False)
    x, artifact = x[:SAMPLES], core.export(model, "finn", x[:1])
    design, expected = build(artifact, x), model(x).detach()
    assert_in_hardware(design, model)
    for stage, outputs in design.outputs.items():
        np.testing.assert_allclose(outputs, expected, atol=1e-5, err_msg=stage)
        chosen = expected[range(SAMPLES), outputs.argmax(1)]  # two classes can have equal sums
        np.testing.assert_allclose(chosen, expected.amax(1), atol=1e-5, err_msg=stage)


@pytest.mark.parametrize(("kind", "bits"), [("mlp", 1), ("residual", 4)])
def test_integer_input_leaves_no_float_stream(kind, bits):
    model, x = trained(kind, bits)
    x, artifact = x[:4], core.export(model, "finn", x[:1], integer_input=True)
    design = build(artifact, torch.round(x * 8))
    assert_in_hardware(design, model)
    assert design.floats == []
    design.assert_gives(model(x))


@pytest.mark.parametrize(("kind", "bits"), [("mlp", 2), ("cnn", 4)])
def test_a_design_takes_integers_and_gives_a_label(kind, bits):
    model, x = trained(kind, bits)
    model, x = nn.Sequential(model, apply(lambda y: y.argmax(1))), x[:8]
    design = build(core.export(model, "finn", x[:1], integer_input=True), torch.round(x * 8))
    assert (design.floats, design.count("LabelSelect")) == ([], 1)
    design.assert_gives(model(x))


def test_the_best_three_of_scores_with_a_bias_and_a_scale_each():
    torch.manual_seed(0)
    layer = QuantLinear(6, 8, input_quant=po2(4), weight_quant=po2(3, per_channel=True), bias_quant=IntBias())
    layer.weight.data[::2] *= 4
    x = torch.randn(16, 6)
    model = calibrated(nn.Sequential(layer, apply(lambda y: y.argsort(dim=1, descending=True, stable=True)[:, :3])), x)
    design = build(core.export(model, "finn", x[:1]), x)
    assert (design.floats, design.count("LabelSelect")) == (["Thresholding_rtl"], 1)
    design.assert_gives(model(x))


def test_integer_output_leaves_the_scaling_to_the_metadata():
    model, x = trained("cnn", 2)
    artifact = core.export(model, "finn", x[:1], integer_input=True, integer_output=True)
    design = build(artifact, torch.round(x[:4] * 8))
    assert (design.floats, design.software) == ([], ["Transpose"])
    (facts,) = (json.loads(x.value) for x in artifact.model.metadata_props if x.key.startswith("integer_output."))
    design.assert_gives((model(x[:4]) - torch.tensor(facts["offset"])) / torch.tensor(facts["scale"]))
