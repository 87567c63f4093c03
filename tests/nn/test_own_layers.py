"""Layers that users and vendors write are counted and saved rightly, or refused."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import core
from core.nn import QuantLayer, QuantLinear, WeightedLayer
from core.quant import Int


def test_a_layer_with_its_own_compute_has_its_float_layers_products():
    class Mine(QuantLayer, nn.Linear):
        def compute(self, x):
            return F.linear(x, self.weight_quant(self.weight).value, self.bias)

    layer = Mine(8, 4)
    layer.weight_quant = Int(4)
    assert core.summary(layer, torch.randn(2, 8)).layers[0].products == 32


def test_gptq_refuses_a_convolution_that_is_none():
    class Shuffled(WeightedLayer, nn.Conv1d):
        def apply_weight(self, x, weight, bias):
            return F.conv1d(x.flip(1), weight, bias)

    with pytest.raises(core.UnsupportedError, match="cannot be estimated"):
        core.ptq.gptq(Shuffled(4, 4, 3), [torch.randn(16, 4, 8) * torch.arange(4)[:, None]], progress=False)


def test_a_further_slot_is_saved_quantized(tmp_path):
    class Gated(WeightedLayer, nn.Linear):
        quantizer_slots = (*QuantLayer.quantizer_slots, "gate_quant")

        def apply_weight(self, x, weight, bias):
            return F.linear(x, weight, bias) * self.gate_quant(self.gate).value

    layer = Gated(4, 3)
    layer.gate = nn.Parameter(torch.tensor([0.1, 0.3, 0.7]))
    layer.gate_quant = Int(4)
    core.save_integers(nn.Sequential(layer), torch.randn(2, 4), tmp_path / "file")
    saved = safetensors.torch.load_file(tmp_path / "file")
    assert [1, 3, 7] in [x.tolist() for key, x in saved.items() if "gate" in key]


def test_a_subclass_with_its_own_apply_weight_gets_no_handler_of_its_parents():
    class Flipped(QuantLinear):
        def apply_weight(self, x, weight, bias):
            return F.linear(x.flip(-1), weight, bias)

    assert (
        "changes what" in core.check(Flipped(4, 2), "standard", torch.randn(2, 4), rehearse=False).problems[0].message
    )
