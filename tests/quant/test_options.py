import itertools
import pickle

import attrs
import pytest
import torch
from torch import nn

import core
from core import nn as qnn
from core.quant import (
    MSE,
    AbsMax,
    AbsMean,
    Binary,
    Fixed,
    Int,
    IntBias,
    Learned,
    MeanSigma,
    MinMax,
    Percentile,
    Ternary,
)

BAD = [
    (lambda: qnn.QuantLinear(2, 2, weight_bitwidth=4), "QuantLinear: .*weight_bitwidth.*\n.*weight_quant"),
    (lambda: qnn.QuantConv2d(2, 2, 1, weight_bit_width=4), "QuantConv2d: .*weight_bit_width"),
    (lambda: qnn.QuantReLU(bit_width=4), "QuantReLU: .*bit_width"),
    (lambda: qnn.QuantMaxPool2d(2, strides=2), "Did you mean `stride`"),
    (lambda: qnn.QuantEltwiseAdd(Int(4)), "by keyword"),
    (lambda: qnn.QuantLinear(2, 2, weight_quant=4), r"Int\(8\)"),
    (lambda: qnn.QuantReLU(Int), "act_quant"),
    (lambda: qnn.QuantActivation(nn.GELU), "instance"),
    (lambda: qnn.QuantHardTanh(min_val=1, max_val=0), "max_val"),
    (lambda: qnn.QuantMaxPool2d(2, return_indices=True), "torch's layer"),
    (lambda: Int(4, per_chanel=True), "Did you mean `per_channel`"),
    (lambda: Int(4, True), "by keyword"),
    (lambda: Int(), "bits"),
    *[(lambda bits=bits: Int(bits), "1 to 32") for bits in (0, -1, 2.5, 33, True, "8", None)],
    *[
        (lambda value=value: Fixed(value), "positive")
        for value in (-1, 0, torch.nan, torch.inf, 1e-60, "1", [], [1, 0])
    ],
    (lambda: Int(1, signed=True), "Binary"),
    (lambda: qnn.QuantLinear(2, 2, weight_quant=Int(1)), "QuantLinear.weight_quant: .*\n.*Binary"),
    (lambda: qnn.QuantIdentity(Int(1)), "Binary"),
    (lambda: Int(1, narrow=True), "narrow"),
    (lambda: Int(4, rounding="nearest"), "half_even"),
    (lambda: Int(4, signed="no"), "signed"),
    (lambda: Int(4, scale=0.5), r"Fixed\(0.5\)"),
    (lambda: Binary(scale=1), "Fixed"),
    (lambda: Int(4, power_of_two=True, scale=Fixed(0.3)), "power of two"),
    (lambda: Int(4, scale=Fixed(0.5, zero_point=3)), "symmetric=False"),
    (lambda: Int(4, scale=Fixed([0.5, 1])), "per_channel=True"),
    (lambda: qnn.QuantReLU(Int(2, symmetric=False, scale=Fixed(1, zero_point=9))), "from 0 to 3"),
    (lambda: qnn.QuantLinear(2, 3, weight_quant=Int(4, per_channel=True, scale=Fixed([1, 2]))), "3 channels"),
    (lambda: qnn.QuantReLU(Int(4, per_channel=True)), "channels="),
    (lambda: qnn.QuantCat(input_quant=Int(4, per_channel=True), channels=4), "output_quant"),
    (lambda: qnn.QuantReLU(IntBias()), "only a bias"),
    (lambda: IntBias(64), "2 to 32"),
    (lambda: Percentile(0.999), "50 to 100"),
    (lambda: MeanSigma(-1), "positive"),
    (lambda: Learned(Learned()), "init"),
    (lambda: Learned(warmup=0), "warmup"),
]


@pytest.mark.parametrize(("build", "message"), BAD)
def test_bad_options_raise_at_construction(build, message):
    with pytest.raises(core.ConfigError, match=message) as caught:
        build()
    assert caught.value.layer
    assert caught.value.remedy


def test_specs_are_frozen_values():
    spec = Int(4, scale=Percentile(99))
    assert spec == Int(4, scale=Percentile(99.0)) == pickle.loads(pickle.dumps(spec))
    assert Int(4, scale=AbsMax) == Int(4, scale=AbsMax())
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        spec.bits = 8


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(core.ConfigError("cause.", "remedy.", "layer")))
    assert (type(error), str(error)) == (core.ConfigError, "layer: cause.\nRemedy: remedy.")


def test_layers_choose_sign_and_range():
    x = torch.randn(100)
    layers = [qnn.QuantReLU, qnn.QuantSigmoid, qnn.QuantTanh, qnn.QuantHardTanh, qnn.QuantIdentity]
    assert [layer(return_quant_tensor=True)(x).signed for layer in layers] == [False, False, True, True, True]
    assert not qnn.QuantHardTanh(min_val=0, max_val=6, return_quant_tensor=True)(x).signed
    assert not qnn.QuantActivation(nn.ReLU6(), return_quant_tensor=True)(x).signed
    assert qnn.QuantReLU(Int(8, signed=True), return_quant_tensor=True)(x).signed
    assert qnn.QuantReLU(Int(1), return_quant_tensor=True)(x).codes().unique().tolist() == [0, 1]
    assert qnn.QuantLinear(4, 4).quant_weight().grid.min_code == -127
    assert qnn.QuantLinear(4, 4, weight_quant=Int(8, narrow=False)).quant_weight().grid.min_code == -128


@pytest.mark.parametrize("rule", [None, Fixed(0.25), AbsMax, AbsMean, MinMax, Percentile, MeanSigma, MSE, Learned])
def test_every_combination_of_options_trains(rule):
    for bits, symmetric, per_channel, power_of_two in itertools.product((2, 32), *[(True, False)] * 3):
        options = {"per_channel": per_channel, "power_of_two": power_of_two, "scale": rule}
        others = [Binary(**options), Ternary(**options)] if bits == 2 and symmetric else []
        for spec in (Int(bits, symmetric=symmetric, **options), *others):
            slots = dict.fromkeys(("weight_quant", "bias_quant", "input_quant", "output_quant"), spec)
            layer = qnn.QuantConv1d(3, 4, 2, return_quant_tensor=True, **slots)
            x = torch.randn(5, 3, 6)
            layer(x).square().sum().backward()
            assert all(parameter.grad.isfinite().all() for parameter in layer.parameters()), spec
            for y in (layer.eval()(x), layer.quant_weight(), layer.quant_bias()):
                assert y.is_valid, spec
                assert y.scale.numel() == (4 if per_channel else 1), spec
                assert y.grid.power_of_two or not power_of_two, spec


@pytest.mark.parametrize(
    "verb",
    [
        core.quantize,
        core.quantize_layers,
        core.load_checkpoint,
        *[getattr(core.ptq, name) for name in core.ptq.__all__],
    ],
)
def test_a_misspelt_keyword_of_a_verb_is_named(verb):
    with pytest.raises(
        core.ConfigError, match=rf"{verb.__name__}: there is no option `modle`.\nRemedy: Did you mean `model`"
    ):
        verb(modle=None)
