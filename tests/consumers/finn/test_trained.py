"""Trained networks through FINN's front end, to specialised layers and a resource estimate."""

import numpy as np
import pytest
import torch
from finn_flow import build
from trained_networks import trained

import core
from core.nn import QuantConv2d, QuantLinear

NETWORKS = [("mlp", 1), ("mlp", 2), ("cnn", 1), ("cnn", 2), ("cnn", 4), ("depthwise", 4), ("residual", 4)]
SAMPLES = 16


def assert_in_hardware(design, model):
    assert design.count("MVAU", "VVAU") == sum(isinstance(each, QuantConv2d | QuantLinear) for each in model.modules())
    assert design.resources["LUT"] > 0


@pytest.mark.parametrize(("kind", "bits"), NETWORKS)
def test_no_sample_differs_at_any_stage(kind, bits):
    model, x = trained(kind, bits)
    x, artifact = x[:SAMPLES], core.export(model, "finn", x[:1])
    assert ((x * 8) % 1 == 0.5).float().mean() > 0.1  # ties
    design = build(artifact.model, x)
    assert_in_hardware(design, model)
    assert design.software in (["Flatten"], ["Transpose"])
    assert ("XnorPopcountMatMul" in design.streamlined) == (bits == 1)
    for stage, outputs in design.outputs.items():
        np.testing.assert_array_equal(outputs, model(x).detach(), stage)


@pytest.mark.parametrize(("kind", "bits"), NETWORKS)
def test_float_scales_give_the_same_labels(kind, bits):
    model, x = trained(kind, bits, power_of_two=False)
    x, artifact = x[:SAMPLES], core.export(model, "finn", x[:1])
    design, expected = build(artifact.model, x), model(x).detach()
    assert_in_hardware(design, model)
    for stage, outputs in design.outputs.items():
        np.testing.assert_allclose(outputs, expected, atol=1e-5, err_msg=stage)
        chosen = expected[range(SAMPLES), outputs.argmax(1)]  # two classes can have equal sums
        np.testing.assert_allclose(chosen, expected.amax(1), atol=1e-5, err_msg=stage)


@pytest.mark.parametrize(("kind", "bits"), [("mlp", 1), ("residual", 4)])
def test_integer_input_leaves_no_float_stream(kind, bits):
    model, x = trained(kind, bits)
    x, artifact = x[:4], core.export(model, "finn", x[:1], integer_input=True)
    design = build(artifact.model, torch.round(x * 8))
    assert_in_hardware(design, model)
    assert design.floats == []
    for stage, outputs in design.outputs.items():
        np.testing.assert_array_equal(outputs, model(x).detach(), stage)
