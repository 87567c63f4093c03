"""`estimate`, which runs the build script in a process of its own, as a user does."""

import copy

import pytest
import torch
from fpga_networks import CoreKit, block, dense
from torch import nn

import core
from core_plugin_finn import estimate


def test_an_untrained_model_gets_figures_for_each_layer_and_stays_as_it_is():
    kit = CoreKit(2, 2)
    model = nn.Sequential(kit.entry(), *block(kit, 1, 4), nn.Flatten(), *dense(kit, 144, 16, 10))
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="FINN reaches"):
        result = estimate(model, torch.randn(8, 1, 8, 8), board="Pynq-Z1", target_fps=50_000_000)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    matrix = [each for each in result.layers if each.name.startswith("MVAU")]
    assert [each.layer for each in matrix] == ["1", "5", "8"]
    assert matrix[0].cycles == 36  # unfolded, it takes one of the 6x6 pixels in each cycle
    assert result.lut > sum(each.lut for each in matrix) > 0
    assert result.fps == 100e6 / max(each.cycles for each in result.layers)
    assert f"{result.lut:,}" in str(result).splitlines()[-1]


def test_limited_accumulators_are_narrower_in_finn():
    model, x = nn.Sequential(nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), torch.rand(16, 196)
    found = {}
    for limit in (None, 10):
        quantized = core.quantize(model, "finn", x[:1], weight_bits=4, act_bits=4, accumulator_bits=limit)
        result = estimate(quantized, x, board="Pynq-Z1", target_fps=1000)
        found[limit] = [each.accumulator_bits for each in result.layers if each.name.startswith("MVAU")]
    assert max(found[10]) <= 10 < max(found[None])
