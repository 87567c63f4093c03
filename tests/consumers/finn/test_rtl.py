"""Trained networks in the RTL that FINN generates for them."""

import json

import numpy as np
import pytest
import torch
from finn_rtl import simulate
from trained_networks import trained

import core


@pytest.mark.parametrize(("kind", "windows"), [("mlp", 0), ("strided", 2)])
def test_no_output_differs(kind, windows, tmp_path):
    model, x = trained(kind, 4)
    x, artifact = x[:128], core.export(model, "finn", x[:1], integer_input=True, integer_output=True)
    outputs, layers = simulate(artifact, torch.round(x * 8).movedim(1, -1), tmp_path, target_fps=50_000)
    assert layers.count("ConvolutionInputGenerator_rtl") == windows
    assert layers.count("MVAU_rtl") == sum(hasattr(each, "weight_quant") for each in model.modules())
    (facts,) = (json.loads(x.value) for x in artifact.model.metadata_props if x.key.startswith("integer_output."))
    np.testing.assert_array_equal(outputs * facts["scale"] + facts["offset"], model(x).detach())
