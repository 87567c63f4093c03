"""Codes against exact rational arithmetic, and gradients against their formulas."""

import numpy as np
import pytest
import reference
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from models import fixed, on_grid

from core.nn import QuantIdentity, QuantLinear, QuantReLU
from core.quant import Binary, Fixed, Int, Learned, Ternary


@pytest.mark.parametrize("rounding", reference.ROUND)
@given(
    bits=st.integers(1, 32),
    signed=st.booleans(),
    narrow=st.booleans(),
    offset=st.integers(0, 9),
    scale=st.sampled_from([1.0, 2.0**-7, 0.1, 3.7]),
    steps=st.lists(st.floats(-300, 300) | st.integers(-600, 600).map(lambda n: n / 2), min_size=8, max_size=30),
)
def test_codes_equal_the_reference(rounding, bits, signed, narrow, offset, scale, steps):
    assume(bits > 1 or not (signed or narrow))
    low, high = reference.code_range(bits, signed, narrow)
    zero_point = min(offset, high)
    x = torch.tensor(steps) * scale
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1)])
    rule = Fixed(scale, zero_point=zero_point)
    spec = Int(bits, signed=signed, narrow=narrow, symmetric=not zero_point, rounding=rounding, scale=rule)
    expected = torch.tensor([reference.code(v, scale, zero_point, low, high, rounding) for v in x.tolist()])
    for source in (x, x.clone().requires_grad_()):
        y = QuantIdentity(spec, return_quant_tensor=True)(source)
        assert torch.equal(y.codes(), expected)
        assert torch.equal(y.value, (expected - zero_point) * torch.tensor(scale))
        assert torch.equal(y.grid.encode(x), expected)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", [2, 8, 16, 24, 25, 31, 32])
def test_infinities_saturate_at_the_exact_ends(bits, signed):
    y = on_grid([-torch.inf, torch.inf], 0.5, bits, signed=signed)
    assert tuple(y.codes().tolist()) == reference.code_range(bits, signed, False)
    assert y.is_valid


def test_near_ties_use_true_division():
    scale = np.float32(0.037)
    x = ((np.arange(-120, 120) + 0.5) * scale).astype(np.float32)
    expected = np.rint(x / scale)
    assert (np.rint(x * (1 / scale)) != expected).any()
    assert on_grid(x, float(scale)).codes().tolist() == expected.tolist()


def test_there_is_no_negative_zero():
    assert not on_grid([-0.1], 1.0).value.signbit()


@pytest.mark.parametrize("spec", [fixed(1.0), Binary(), Ternary()])
def test_nan_stays_nan(spec):
    assert QuantIdentity(spec)(torch.tensor([torch.nan])).isnan()


def test_binary_and_ternary_values():
    x = torch.tensor([-3.0, -0.5, -1e-30, 0.0, 0.5, 0.6])
    assert QuantIdentity(Binary())(x).tolist() == [-1, -1, -1, 1, 1, 1]
    assert QuantIdentity(Ternary())(x).tolist() == [-1, 0, 0, 0, 0, 1]
    layer = QuantLinear(6, 1, weight_quant=Binary())
    layer.weight.data = x[None]
    assert layer.quant_weight().scale.item() == pytest.approx(4.6 / 6)
    assert layer.quant_weight().codes().tolist() == [[-1, -1, -1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (QuantIdentity(fixed(0.5, 3)), [0, 1, 1, 1, 1, 0]),
        (QuantReLU(fixed(0.5, 2)), [0, 0, 0, 1, 1, 0]),
        (QuantIdentity(Binary()), [0, 0, 1, 1, 0, 0]),
    ],
)
def test_activation_gradients_stop_outside_the_range(layer, expected):
    x = torch.tensor([-3.0, -2.0, -0.1, 0.3, 1.6, 2.0], requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("spec", [Binary(), Ternary(), fixed(0.001, 2)])
def test_a_clipped_weight_still_gets_its_gradient(spec):
    layer = QuantLinear(5, 3, weight_quant=spec)
    layer(torch.ones(1, 5)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(3, 5))


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_scale_gradient_equals_that_of_the_unfused_formula(per_channel):
    spec = Int(3, per_channel=per_channel, scale=Learned(0.3))
    x, upstream = torch.randn(50, 4), torch.randn(50, 4)
    y = QuantIdentity(spec, channels=4, return_quant_tensor=True)(x)
    (found,) = torch.autograd.grad(y.value, y.scale, upstream)
    scale = y.scale.detach().requires_grad_()
    ratio = x / scale
    steps = ratio + (ratio.round() - ratio).detach()
    inside = (steps >= -4) & (steps <= 3)
    (expected,) = torch.autograd.grad(torch.where(inside, steps, steps.detach().clamp(-4, 3)) * scale, scale, upstream)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)  # the saved residual has 12 bits


@pytest.mark.parametrize("spec", [fixed(0.1, rounding="half_away"), Binary()])
def test_fake_quantization_is_one_autograd_node(spec):
    x = torch.randn(4, requires_grad=True)
    y = QuantIdentity(spec)(x)
    (before,) = [node for node, _ in y.grad_fn.next_functions if node is not None]
    assert before.variable is x
