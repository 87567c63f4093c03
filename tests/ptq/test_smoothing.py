"""Equalization for transformers."""

import copy

import pytest
import torch
from models import calibrated, round_trip, sqnr
from token_networks import Transformer, sentences

import core
from core import ptq
from core.quant import Int


def gains_of(model):
    return [key for key in model.state_dict() if key.endswith(".gain")]


def gain_of_equalizing(original, model):
    x, new, plain = sentences(32), sentences(32), copy.deepcopy(model)
    ptq.equalize(model, [x], progress=False)
    with core.unquantized(model):
        torch.testing.assert_close(model(new), original(new), atol=1e-4, rtol=1e-4)
    return sqnr(calibrated(model, x)(new), original(new)) - sqnr(calibrated(plain, x)(new), original(new))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"act_bits": None, "weight_bits": 4, "group_size": 16}])
def test_factors_fold_into_the_norms(options):
    original = Transformer()
    model = core.quantize(original, "standard", sentences(2), **options)
    assert gain_of_equalizing(original, model) > 3
    assert not gains_of(model)


def test_a_model_that_cannot_be_traced():
    original = Transformer(branches=True)
    assert gain_of_equalizing(original, core.quantize_layers(original, weight_quant=Int(4, group_size=16))) > 3


def test_a_norm_that_a_sum_reads_too_gets_a_gain_which_saves_loads_and_exports():
    original, x = Transformer(norm_first=False), sentences(8)
    model, rebuilt = (core.quantize(original, "standard", x[:2]) for _ in range(2))
    plain = copy.deepcopy(calibrated(model, x).state_dict())
    before = model(x)
    assert gain_of_equalizing(original, model) > 3
    assert gains_of(model)
    rebuilt.load_state_dict(model.state_dict())
    assert all(torch.equal(each(x), model(x)) for each in (rebuilt, round_trip(model)))
    assert sqnr(core.export(model, "standard").run(x), model(x)) > 35
    model.load_state_dict(plain)
    assert not gains_of(model)
    assert torch.equal(model(x), before)


def test_without_a_place_for_a_gain_such_a_norm_is_left_alone():
    original = Transformer(norm_first=False)
    model = core.quantize_layers(original, weight_quant=Int(8), input_quant=Int(8))
    gain_of_equalizing(original, model)
    assert torch.equal(model.layers[0].norms[0].weight, original.layers[0].norms[0].weight)


def test_a_channel_that_was_quiet_keeps_room_to_fire_as_others_did_once():
    model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Linear(64, 16)).eval()
    x, new = 0.3 * torch.randn(2, 16, 20, 64)
    x[range(4), 0, range(4)], new[range(16), 0, range(16, 32)] = 20.0, 20.0
    quantized = core.quantize(model, "standard", x[:1])
    core.ptq.equalize(quantized, [x], progress=False)
    assert sqnr(calibrated(quantized, x)(new), model(new)) > 8
