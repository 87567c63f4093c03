"""Groups, dynamic scales, wrap-around and stochastic rounding, against loops in numpy."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import calibrated, fixed

import core
from core.nn import QuantConv2d, QuantConvTranspose1d, QuantIdentity, QuantLinear, QuantMatMul, QuantReLU
from core.quant import AbsMax, AbsMean, Fixed, Float, Int, IntBias, Learned, MinMax

f32 = np.float32


def by_extremes(values, bits, symmetric):
    if symmetric:
        scale = np.abs(values).max() / f32(2 ** (bits - 1) - 1)
        return np.rint(values / scale) * scale
    steps, low, high = f32(2**bits - 1), min(values.min(), f32(0)), max(values.max(), f32(0))
    scale = high / steps - low / steps
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(values / scale) + zero, 0, steps) - zero) * scale


def in_groups(x, size, axis, function):
    def row(values):
        return np.concatenate([function(values[start : start + size]) for start in range(0, len(values), size)])

    return np.apply_along_axis(row, axis, x.detach().numpy())


@given(st.integers(1, 70), st.integers(1, 40), st.sampled_from([2, 4, 8]), st.booleans(), st.sampled_from("01"))
def test_each_group_is_rounded_alone(width, size, bits, symmetric, path):
    torch.manual_seed(width)
    spec, x = {"bits": bits, "group_size": size, "symmetric": symmetric}, torch.randn(2, 3, width, requires_grad=True)
    linear, conv = QuantLinear(width, 3, weight_quant=Int(**spec)), QuantConv2d(width, 2, 2, weight_quant=Int(**spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_JIT", path)
        y = QuantIdentity(Int(dynamic=True, **spec), return_quant_tensor=True).eval()(x)
        cases = [(linear.weight, linear.quant_weight(), 1), (conv.weight, conv.quant_weight(), 1), (x, y, 2)]
    for source, found, axis in cases:
        wanted = in_groups(source, size, axis, lambda values: by_extremes(values, bits, symmetric))
        np.testing.assert_array_equal(found.value.detach(), wanted)
        assert found.grid.compact(found.scale).shape[axis] == -(-width // size)
        assert torch.autograd.grad(found.value.sum(), source)[0].eq(1).all()


@pytest.mark.parametrize(("inputs", "size", "outputs"), [(64, 32, 5), (70, 32, 5), (5, 8, 1), (1000, 16, 300)])
def test_a_layer_computes_with_the_groups_that_it_shows(inputs, size, outputs):
    layer = QuantLinear(inputs, outputs, bias=False, weight_quant=Int(4, group_size=size))
    layer.weight.data[0, :size] = 0
    used, grad = layer(torch.eye(inputs)).T, torch.randn(outputs, inputs)
    assert torch.equal(used, layer.quant_weight().value)
    used.backward(grad)
    assert torch.equal(layer.weight.grad, grad)


def test_threads_share_the_rows_of_a_large_tensor(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    layer = QuantLinear(1001, 307, weight_quant=Int(4, group_size=32))
    steps = layer.weight.detach() / layer.quant_weight().scale
    assert torch.equal(layer.quant_weight().value, steps.round() * layer.quant_weight().scale)


def test_a_short_group_counts_each_value_once():
    layer = QuantLinear(7, 1, weight_quant=Int(2, group_size=4, scale=AbsMean()))
    layer.weight.data = torch.tensor([[1.0, 1, 1, 1, 9, 0, 0]])
    assert layer.quant_weight().scale.tolist() == [[1, 1, 1, 1, 3, 3, 3]]


def test_a_transposed_convolution_has_its_groups_along_its_inputs():
    layer = QuantConvTranspose1d(6, 2, 3, weight_quant=Int(3, group_size=4))
    wanted = in_groups(layer.weight, 4, 0, lambda values: by_extremes(values, 3, True))
    np.testing.assert_array_equal(layer.quant_weight().value.detach(), wanted)


def test_a_token_is_a_row_or_a_whole_image_and_depends_on_no_other():
    spec, x = Int(4, dynamic=True), torch.randn(3, 4, 5, 6) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1, 1)
    conv, linear = QuantConv2d(4, 1, 1, input_quant=spec).eval(), QuantLinear(6, 1, input_quant=spec).eval()
    assert (conv.input_quant(x).scale.shape, linear.input_quant(x).scale.shape) == ((3, 1, 1, 1), (3, 4, 5, 1))
    assert QuantMatMul(input_quant=spec).other_quant(x).scale.shape == (3, 4, 1, 1)
    assert torch.equal(conv.input_quant(x).value[:1], conv.input_quant(x[:1]).value)
    assert not linear.input_quant(x[0, 0, :1]).grid.per_tensor
    assert linear(x[:0]).shape == (0, 4, 5, 1)
    assert not linear.input_quant(torch.zeros(2, 6)).value.any()
    assert QuantReLU(spec, return_quant_tensor=True)(x).codes().max() == 15


def test_an_activations_groups_can_be_calibrated_and_learned():
    x = torch.randn(200, 10) * torch.tensor([1.0] * 4 + [100.0] * 4 + [0.01] * 2)
    layer = calibrated(QuantLinear(10, 2, input_quant=Int(8, group_size=4, scale=Learned(AbsMax()))), x)
    grid = layer.input_quant(x).grid
    torch.testing.assert_close(grid.compact(grid.scale)[0], torch.stack([g.abs().max() / 127 for g in x.split(4, 1)]))
    layer.train()(x).square().sum().backward()
    assert layer.input_quant.growth.grad.count_nonzero() == 3


@given(st.integers(2, 12), st.booleans(), st.sampled_from([None, 1]), st.sampled_from(["floor", "half_even"]))
def test_wrap_around_keeps_the_lowest_bits(bits, signed, zero_point, rounding):
    rule, x = Fixed(0.25, zero_point=zero_point), torch.arange(-20000, 20000, 7) / 8
    spec = Int(bits, signed=signed, symmetric=not zero_point, scale=rule, rounding=rounding, overflow="wrap")
    y = QuantIdentity(spec, return_quant_tensor=True)(x)
    codes = ((np.floor if rounding == "floor" else np.rint)(x.numpy() * 4).astype(int) + (zero_point or 0)) % 2**bits
    codes -= signed * 2**bits * (codes >> (bits - 1))
    np.testing.assert_array_equal(y.codes(), codes)
    np.testing.assert_array_equal(y.value, (codes - (zero_point or 0)) / 4)


def test_a_range_that_wraps_is_calibrated_to_hold_its_values_and_learns_to_widen():
    x, layer = torch.randn(1000), QuantIdentity(Int(6, overflow="wrap"))
    assert (calibrated(layer, x)(x) - x).abs().max() < 0.1
    (layer(2 * x) - 2 * x).square().sum().backward()
    assert layer.act_quant.growth.grad < 0


@pytest.mark.parametrize(
    ("spec", "value", "neighbours"),
    [
        (fixed(1.0, rounding="stochastic"), -2.25, [-3, -2]),
        (Float("e2m1", scale=Fixed(1.0), rounding="stochastic"), 2.1, [2, 3]),
    ],
)
def test_stochastic_rounding_is_unbiased_seeded_and_only_for_training(spec, value, neighbours):
    layer, x = QuantIdentity(spec, return_quant_tensor=True), torch.full((20000,), value)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(layer(x))
    assert draws[0].value.unique().tolist() == neighbours
    assert float(draws[0].value.mean()) == pytest.approx(value, abs=0.01)
    assert [torch.equal(draws[0].codes(), other.codes()) for other in draws] == [True, True, False]
    assert layer.eval()(x).value.unique().tolist() == [round(value)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Int(4, group_size=0), "`group_size` cannot be 0"),
        (lambda: Int(8, dynamic=True, scale=Learned()), "`dynamic=False`"),
        (lambda: Int(8, dynamic=True, per_channel=True), "a token or a group"),
        (lambda: Int(8, overflow="wrap", narrow=True), "every code"),
        (lambda: Int(8, overflow="clip"), "'saturate' or 'wrap'"),
        (lambda: Int(8, group_size=8, pair_limit=128), "no groups"),
        (lambda: QuantLinear(4, 4, weight_quant=Int(8, dynamic=True)), "weight_quant: `dynamic` is for activations"),
        (lambda: QuantReLU(Int(8, group_size=4, scale=MinMax())), "`dynamic=True`, or pass `channels=`"),
        (lambda: QuantIdentity(Int(8, dynamic=True))(torch.tensor(1.0)), r"shape \(\) lacks"),
        (
            lambda: QuantLinear(4, 4, input_quant=Int(8, dynamic=True), bias_quant=IntBias())(torch.ones(1, 4)),
            "dynamic",
        ),
    ],
)
def test_bad_options_raise(build, message):
    with pytest.raises(core.ConfigError, match=message):
        build()


@pytest.mark.parametrize("scale", [None, core.quant.Learned()])
def test_a_signed_scale_gives_the_extra_code_to_the_larger_side(scale):
    layer = core.nn.QuantLinear(16, 2, weight_quant=core.quant.Int(4, group_size=16, signed_scale=True, scale=scale))
    layer.weight.data = torch.stack([torch.arange(-8.0, 8), torch.arange(-7.0, 9)]) / 4
    assert torch.equal(layer.eval().quant_weight().value, layer.weight)


@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"signed_scale": True, "scale": core.quant.Learned()}])
@pytest.mark.parametrize("size", [1e-7, 1.0, 1e3])
def test_scales_and_offsets_are_exact_in_float16_on_both_paths(options, size):
    spec = core.quant.Int(4, group_size=8, scale_type="float16", **options)
    layer = core.nn.QuantLinear(32, 6, bias=False, weight_quant=spec)
    layer.weight.data = size * torch.randn(6, 32)
    core.calibrate(layer, [torch.eye(32)], progress=False)
    weight = layer.eval().quant_weight()
    for x in (weight.scale, weight.scale * (0 if weight.grid.zero_point is None else weight.grid.zero_point)):
        assert torch.equal(x.half().float(), x)
    assert torch.equal(layer(torch.eye(32)).T, weight.value)
