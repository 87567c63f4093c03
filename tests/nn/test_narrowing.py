"""Trunc, the truncating pools and the accumulator layers, against Python's integers."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import fixed, on_grid
from runtime import run_file
from torch import nn

import core
from core import nn as qnn
from core.quant import Int, Trunc

HAND_ON = {"return_quant_tensor": True}
SCALES = st.sampled_from([0.25, 0.3, 1e-3, 7.0])


def drawn(bits, signed, *shape):
    low = -(2 ** (bits - 1)) if signed else 0
    return torch.randint(low, low + 2**bits, shape)


@given(SCALES, st.integers(2, 12), st.integers(2, 14), st.booleans())
def test_trunc_is_a_shift_and_clamp_saturates(scale, width, bits, signed):
    codes = drawn(width, signed, 50)
    x = on_grid(codes * scale, scale, width, signed=signed)
    shift, truncated = max(width - bits, 0), qnn.TruncQuantAccumulator(bits, **HAND_ON)(x)
    assert truncated.codes().tolist() == [code >> shift for code in codes.tolist()]
    assert (truncated.bit_width, truncated.signed, truncated.scale) == (width - shift, signed, x.scale * 2**shift)
    low, clamped = -(2 ** (bits - 1)) if signed else 0, qnn.ClampQuantAccumulator(bits, **HAND_ON)(x)
    assert clamped.codes().tolist() == [min(max(code, low), low + 2**bits - 1) for code in codes.tolist()]
    assert clamped.scale == x.scale


@given(SCALES, st.integers(2, 8), st.integers(2, 8), st.sampled_from([2, 3, 7]), st.booleans())
def test_a_truncating_pool_is_a_sum_and_a_shift(scale, width, bits, kernel, adaptive):
    codes, options = drawn(width, False, 9, 2, kernel, kernel), {"output_quant": Trunc(bits), **HAND_ON}
    pool = qnn.QuantAdaptiveAvgPool2d(1, **options) if adaptive else qnn.QuantAvgPool2d(kernel, **options)
    shift = max(((2**width - 1) * kernel**2).bit_length() - bits, 0)
    y = pool(on_grid(codes * scale, scale, width, signed=False))
    assert torch.equal(y.codes().flatten(1), codes.sum((2, 3)) >> shift)
    assert y.scale.item() == pytest.approx(scale * 2**shift / kernel**2)


def accumulating(layer):
    linear = qnn.QuantLinear(6, 4, bias=False, weight_quant=Int(4), input_quant=fixed(0.3, 4), **HAND_ON)
    return nn.Sequential(linear, layer)


@pytest.mark.parametrize("layer", [qnn.TruncQuantAccumulator(Trunc(5)), qnn.ClampQuantAccumulator(6)])
def test_they_train_reload_and_export(layer):
    model, x = accumulating(layer), torch.randn(16, 6)
    model(x).square().sum().backward()
    assert model[0].weight.grad.abs().sum() > 0
    stream = io.BytesIO()
    torch.save(model, stream)
    twin = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(run_file(core.export(twin, "standard", x).model, x)[0], model(x))


def test_a_checkpoint_of_another_width_is_refused():
    with pytest.raises(core.ConfigError, match="bits"):
        qnn.TruncQuantAccumulator(4).load_state_dict(qnn.TruncQuantAccumulator(5).state_dict())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Trunc(0), "bits"),
        (lambda: qnn.ClampQuantAccumulator(2.5), "bits"),
        (lambda: qnn.QuantLinear(2, 2, weight_quant=Trunc(4)), "Int"),
        (lambda: qnn.TruncQuantAccumulator(4)(torch.ones(2)), "return_quant_tensor"),
        (lambda: qnn.ClampQuantAccumulator(1)(on_grid([1.0], 1.0)), "2 bits"),
    ],
)
def test_bad_uses_raise(call, words):
    with pytest.raises(core.ConfigError, match=words):
        call()
