import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import core
from core.nn import QuantConvTranspose1d, QuantConvTranspose2d, QuantIdentity
from core.quant import Fixed, Int, IntBias, Learned


def scattered(codes, weight, layer):
    """Each input adds its kernel to the output, in integers."""
    (stride,), (gap,), (cut,), (extra,) = layer.stride, layer.dilation, layer.padding, layer.output_padding
    inputs, per_group, taps = weight.shape
    full = np.zeros((layer.out_channels, (codes.shape[1] - 1) * stride + gap * (taps - 1) + 1 + extra), np.int64)
    for i, o, place, tap in itertools.product(*map(range, (inputs, per_group, codes.shape[1], taps))):
        output = i // (inputs // layer.groups) * per_group + o
        full[output, place * stride + tap * gap] += codes[i, place] * weight[i, o, tap]
    return full[:, cut : full.shape[1] - cut]


@given(*[st.integers(1, 3)] * 6, st.integers(0, 1), st.booleans())
def test_it_gives_the_integer_sums(groups, inputs, outputs, taps, stride, gap, cut, per_channel):
    torch.manual_seed(0)
    spec = Int(4, per_channel=per_channel, power_of_two=True)
    sizes = groups * inputs, groups * outputs, taps, stride, cut, stride - 1, groups, True, gap
    layer = QuantConvTranspose1d(*sizes, weight_quant=spec, bias_quant=IntBias(), return_quant_tensor=True)
    x = QuantIdentity(Int(4, scale=Fixed(0.25)), return_quant_tensor=True)(torch.randn(1, groups * inputs, 4))
    y, weight = layer(x), layer.quant_weight()
    assert weight.shape == layer.weight.shape
    assert weight.is_valid
    expected = (
        scattered(x.codes()[0].numpy(), weight.codes().numpy(), layer) + layer.quant_bias().codes()[:, None].numpy()
    )
    assert y.is_valid
    assert np.array_equal(y.codes()[0], expected)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_each_output_channel_has_its_own_scale(groups):
    layer = QuantConvTranspose2d(4, 8, 3, groups=groups, bias=False, weight_quant=Int(8, per_channel=True))
    sizes = 10.0 ** torch.arange(8)
    layer.weight.data *= sizes.view(groups, 1, -1).expand(-1, 4 // groups, -1).reshape(4, -1, 1, 1)
    twin = nn.ConvTranspose2d(4, 8, 3, groups=groups, bias=False)
    twin.weight, x = layer.weight, torch.randn(2, 4, 5, 5)
    assert ((layer(x) - twin(x)).abs().amax((0, 2, 3)) < 0.02 * sizes).all()
    assert layer.quant_weight().scale.unique().numel() == 8


@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (4, 3, 5)])
def test_it_takes_torchs_arguments_and_checkpoint(shape):
    arguments = 4, 6, (3, 2), 2, (1, 0), (1, 0), 2, True, (1, 2)
    twin, layer = nn.ConvTranspose2d(*arguments), QuantConvTranspose2d(*arguments, weight_quant=None)
    layer.load_state_dict(twin.state_dict())
    x = torch.randn(shape)
    assert torch.equal(layer(x), twin(x))
    assert torch.equal(layer(x, output_size=(5, 12)), twin(x, output_size=(5, 12)))


def test_gradients_reach_the_weight_and_its_scales():
    layer = QuantConvTranspose2d(4, 6, 2, groups=2, weight_quant=Int(4, per_channel=True, scale=Learned()))
    layer(torch.randn(2, 4, 3, 3)).square().sum().backward()
    assert layer.weight.grad.any()
    assert layer.weight_quant.growth.grad.count_nonzero() == 6


def test_other_padding_modes_are_refused():
    with pytest.raises(core.ConfigError, match="QuantConvTranspose2d: `padding_mode`"):
        QuantConvTranspose2d(1, 1, 3, padding_mode="reflect")


def decoder(groups):
    norm = nn.BatchNorm2d(8)
    for tensor in (norm.weight, norm.running_var):
        tensor.data.uniform_(0.3, 2)
    norm.running_mean.normal_()
    last = nn.ConvTranspose2d(8, 4, (3, 2), (2, 1), (1, 0), (1, 0), groups, dilation=(1, 2))
    return nn.Sequential(nn.ConvTranspose2d(4, 8, 3, 2, groups=groups), norm, nn.ReLU(), last).eval()


@pytest.mark.parametrize("groups", [1, 2])
def test_quantize_takes_it_and_folds_its_batch_norm(groups):
    model, x = decoder(groups), torch.randn(8, 4, 4, 4)
    quantized = core.quantize(model, "standard", x, weight_bits=12, act_bits=12).eval()
    core.calibrate(quantized, [x], progress=False)
    assert [type(quantized[i]) for i in (0, 1, 3)] == [QuantConvTranspose2d, nn.Identity, QuantConvTranspose2d]
    torch.testing.assert_close(quantized(x), model(x), atol=0.01, rtol=0)


@pytest.mark.parametrize("bits", [3, 7])
@pytest.mark.parametrize("groups", [1, 2])
def test_gptq_lowers_its_error(groups, bits):
    model = decoder(groups)
    x, unseen = (torch.randn(2, 64, 1, 4, 4).cumsum(-1).cumsum(-2) + 0.2 * torch.randn(2, 64, 4, 4, 4)).unbind()
    errors = []
    for method in (core.calibrate, core.ptq.optimize):
        quantized = core.quantize(model, "standard", x, weight_bits=bits, act_bits=14).eval()
        method(quantized, [x], progress=False)
        errors.append((quantized(unseen) - model(unseen)).square().mean())
    assert errors[1] < 0.5 * errors[0]


def test_a_weight_tied_to_a_convolution_gets_scales_along_its_own_outputs():
    model = nn.Sequential(nn.Conv1d(2, 5, 3), nn.ConvTranspose1d(5, 2, 3))
    model[1].weight, x = model[0].weight, torch.randn(2, 2, 8)
    spec = Int(8, per_channel=True)
    for result in (core.quantize(model, "standard", x), core.quantize_layers(model, weight_quant=spec)):
        assert result[0].weight is result[1].weight
        assert [result[i].quant_weight().scale.numel() for i in (0, 1)] == [5, 2]
        torch.testing.assert_close(result(x), model(x), atol=0.05, rtol=0)


def test_summary_counts_its_products_and_its_sums():
    layer = QuantConvTranspose2d(4, 2, 2, 2, bias=False, weight_quant=Int(4), input_quant=Int(4, signed=False))
    layer.weight.data.fill_(1.0)
    (row,) = core.summary(layer, torch.rand(1, 4, 3, 3)).layers
    assert (row.products, row.size_bits) == (4 * 9 * 2 * 4, 32 * 4)
    assert row.accumulator_bits == (15 * 7 * 4).bit_length() + 1  # at this stride, one tap of each channel
