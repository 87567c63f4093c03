"""`accumulator_bits`, against the worst input of each output, summed in int64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import calibrated, fixed, sqnr
from torch import nn

import core
from core.nn import QuantConv2d, QuantEmbedding, QuantLinear
from core.quant import AbsMax, Binary, Fixed, Int, IntBias, MinMax

INPUTS = [Int(4, signed=False), Int(8), Int(5, symmetric=False, scale=MinMax()), Binary()]


def assert_fits(layer, x, bits):
    """Each output meets the input that drives it furthest up, and that which drives it furthest down."""
    grid = layer.input_quant(x).grid
    low, high = (
        code - int(0 if grid.zero_point is None else grid.zero_point) for code in (grid.min_code, grid.max_code)
    )
    codes = layer.quant_weight().codes().flatten(1)
    bias = torch.zeros(len(codes), 1) if layer.bias_quant is None else layer.quant_bias().codes()[:, None]
    sums = torch.cat([(codes * torch.where(codes > 0, a, b)).cumsum(1) for a, b in ((high, low), (low, high))], 1)
    sums = torch.cat([sums, sums + bias, bias], 1)
    assert -(2 ** (bits - 1)) <= sums.min() <= sums.max() < 2 ** (bits - 1)
    return float(sums.abs().max()) / 2 ** (bits - 1)


@given(st.integers(6, 18), st.integers(2, 8), st.sampled_from(INPUTS), *[st.booleans()] * 4)
def test_no_partial_sum_overflows(limit, bits, activation, per_channel, power_of_two, has_bias, is_learned):
    torch.manual_seed(limit * bits)
    options = {"per_channel": per_channel, "power_of_two": power_of_two, "scale": None if is_learned else AbsMax()}
    weights, x = Int(bits, accumulator_bits=limit, **options), torch.randn(8, 6, 4, 4) + 0.5
    layer = QuantConv2d(
        6, 4, 3, weight_quant=weights, input_quant=activation, bias_quant=IntBias() if has_bias else None
    )
    layer.weight.data += torch.tensor([0, 0.1, -0.1, 0]).view(4, 1, 1, 1)
    layer(x)
    found = []
    for path in "01":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CORE_JIT", path)
            assert_fits(layer.eval(), x, limit)
            found.append(layer.quant_weight().scale)
    assert torch.equal(*found)


def test_training_keeps_the_limit_at_every_step_and_uses_the_room():
    weights = Int(4, per_channel=True, accumulator_bits=10)
    layer = QuantLinear(100, 3, weight_quant=weights, input_quant=fixed(1 / 15, 4, signed=False), bias_quant=IntBias())
    x, optimizer = torch.rand(256, 100), torch.optim.Adam(layer.parameters(), 0.01)
    wanted, losses = x[:, :3] - x[:, 3:6], []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        optimizer.zero_grad()
        losses.append((layer(x) - wanted).square().mean())
        losses[-1].backward()
        optimizer.step()
        schedule.step()
        share = assert_fits(layer, x, 10)
    assert losses[-1] < 0.2 * losses[0]
    assert share > 0.8


@pytest.mark.parametrize(("bits", "limit"), [(4, 12), (8, 16)])
def test_gptq_keeps_the_limit_and_gains(bits, limit):
    x, model = (torch.randn(2000, 12) @ torch.randn(12, 64)).relu(), nn.Sequential(nn.Linear(64, 8))
    quantized = core.quantize(
        model, "standard", x[:1], weight_bits=bits, act_bits=bits + 2 * (bits < 8), accumulator_bits=limit
    )
    nearest = calibrated(copy.deepcopy(quantized), x[:1000])
    core.ptq.optimize(quantized.eval(), [x[:1000]], progress=False)
    assert_fits(quantized[0], x, limit)
    assert sqnr(quantized(x[1000:]), model(x[1000:])) > sqnr(nearest(x[1000:]), model(x[1000:])) + 3
    assert core.summary(quantized, x).layers[0].accumulator_bits == limit
    assert core.export(quantized, "standard").verification.exact


def test_check_proves_it_from_the_integers():
    layer = QuantLinear(64, 4, weight_quant=Int(8, accumulator_bits=14), input_quant=fixed(0.1))
    x = torch.randn(4, 64)
    assert core.check(layer, "standard", x, rehearse=False).ok
    layer.weight_quant.constraint = lambda scale: scale / 4
    (problem,) = [each for each in core.check(layer, "standard", x).problems if each.severity == "error"]
    assert "can need 1" in problem.message
    assert "`accumulator_bits` is 14" in problem.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "input lies on no grid"),
        ({"input_quant": Int(8, per_channel=True)}, "one scale for all"),
        ({"input_quant": Int(8), "bias_quant": Int(8)}, "a scale of its own"),
    ],
)
def test_a_layer_that_cannot_keep_it_says_so(options, message):
    with pytest.raises(core.ConfigError, match=message):
        QuantLinear(4, 4, weight_quant=Int(4, accumulator_bits=12), **options)(torch.randn(2, 4))


@pytest.mark.parametrize(
    "options", [{"symmetric": False}, {"group_size": 8}, {"rounding": "ceil"}, {"scale": Fixed(1)}]
)
def test_formats_that_cannot_keep_it_are_refused(options):
    with pytest.raises(core.ConfigError, match="together with `accumulator_bits`"):
        Int(4, accumulator_bits=12, **options)
    with pytest.raises(core.ConfigError, match="cannot limit"):
        QuantEmbedding(4, 4, weight_quant=Int(4, accumulator_bits=12))
