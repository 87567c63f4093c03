"""Zeros, empty batches, other float types and other memory layouts."""

import copy

import pytest
import torch
from models import calibrated, cnn, fixed, images, on_grid

from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import MSE, AbsMax, AbsMean, Binary, Int, IntBias, MeanSigma, MinMax, Percentile, Ternary

RULES = [None, AbsMax, AbsMean, MinMax, Percentile, MeanSigma, MSE]
SPECS = [Int(8), Int(4, per_channel=True), Int(8, power_of_two=True, per_channel=True), Int(8, symmetric=False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_zeros_stay_zeros(rule, symmetric, dtype):
    layer = QuantIdentity(Int(8, scale=rule, symmetric=symmetric)).to(dtype)
    x = torch.zeros(3, 5000, dtype=dtype, requires_grad=True)
    layer(x).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))
    assert torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("bias_bits", [8, 16, 32])
@pytest.mark.parametrize(("rows", "weight"), [(slice(1), 0.0), (slice(None), 0.0), (slice(None), 1e-12)])
@pytest.mark.parametrize("spec", [*SPECS, Ternary()])
def test_a_bias_survives_zero_weights(spec, rows, weight, bias_bits, dtype):
    layer = QuantLinear(4, 3, weight_quant=spec, input_quant=Int(8), bias_quant=IntBias(bias_bits)).to(dtype)
    layer.weight.data[rows] = weight
    layer.bias.data.fill_(0.5)
    y = layer(torch.randn(6, 4, dtype=dtype))
    y.sum().backward()
    assert y[:, 0].tolist() == pytest.approx([0.5] * 6, abs=0.01)
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad[0].any()


def test_a_zero_binary_channel_adds_next_to_nothing():
    layer = QuantLinear(4, 1, bias=False, weight_quant=Binary())
    layer.weight.data.zero_()
    assert layer(torch.ones(4)).abs() < 0.005


@pytest.mark.parametrize("rule", RULES)
def test_an_empty_batch_changes_nothing(rule):
    model = cnn()
    model.act.act_quant = Int(4, scale=rule)
    for _ in range(2):  # before any data, and in the middle of warm-up
        before = copy.deepcopy(model.state_dict())
        y = model(images(0))
        y.sum().backward()
        assert y.shape == (0, 5)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        model(images())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("bits", [4, 8, 12])
def test_other_float_types_give_the_codes_of_wide_arithmetic(dtype, bits):
    x = (torch.randn(4000, dtype=torch.float64) * 3).to(dtype).requires_grad_()
    layer = calibrated(QuantIdentity(Int(bits), return_quant_tensor=True), torch.randn(4000) * 3)
    scale = layer(torch.zeros(1)).scale.detach()
    y = layer.to(dtype)(x)
    wide = x.detach().to(torch.promote_types(dtype, torch.float32))
    expected = (wide / scale).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).long()
    assert y.dtype == y.value.dtype == dtype
    assert torch.equal(y.codes(), expected)
    assert torch.equal(y.view(2, -1).relu().codes(), expected.view(2, -1).relu())
    assert dtype == torch.float64 or y.float().is_valid
    y.value.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))


def test_the_largest_float16_does_not_round_to_infinity():
    assert QuantIdentity(fixed(1024.0))(torch.tensor([65504.0], dtype=torch.float16)).isfinite()


def test_float64_keeps_its_precision():
    assert on_grid(torch.tensor([0.5 + 1e-12], dtype=torch.float64), 1.0).codes() == 1


def test_autocast_changes_no_code():
    model, x = calibrated(cnn(8, power_of_two=False), images(64)), images(64)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = model[:3](x)
        model(x).sum().backward()
    assert torch.equal(found.codes(), model[:3](x).codes())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_gives_the_codes_of_its_float32_copy(dtype):
    narrow = calibrated(cnn(8, power_of_two=False), images(64)).to(dtype)[:2]
    narrow.conv.output_quant, narrow.conv.return_quant_tensor = fixed(0.013), True
    x = images(64).to(dtype)
    assert narrow(x).dtype == dtype
    assert torch.equal(narrow(x).codes(), copy.deepcopy(narrow).float()(x.float()).codes())


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.mT[:, :, ::2],
        lambda x: x[:1].expand(4, -1, -1, -1),
    ],
)
def test_memory_layout_changes_no_value(layout, rule, per_channel):
    x = layout(torch.randn(4, 3, 20, 20))
    assert not x.is_contiguous()
    first, second = (QuantReLU(Int(4, scale=rule, per_channel=per_channel), channels=3) for _ in range(2))
    assert torch.equal(first(x), second(x.contiguous()))


def test_channels_last_weights_have_the_same_codes():
    layer = QuantConv2d(8, 8, 3, weight_quant=Ternary(per_channel=True))
    before = layer.quant_weight().value
    assert torch.equal(layer.to(memory_format=torch.channels_last).quant_weight().value, before)
