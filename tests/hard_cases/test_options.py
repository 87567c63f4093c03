"""Options that make no sense are refused before any target sees them."""

import pytest
from hard_networks import each_target, small_cnn
from models import images

import core
from core.nn import QuantLinear
from core.quant import Fixed, Int


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: QuantLinear(2, 2, weight_bitwidth=4), "QuantLinear.*weight_bitwidth"),
        *[(lambda bits=bits: Int(bits), f"bits.*{bits}") for bits in (0, 2.5, 33)],
        (lambda: Fixed(-1.0), "Fixed.*-1"),
        (lambda: Int(1, signed=True), "Binary"),
        (lambda: QuantLinear(2, 2, weight_quant=Int(1)), "Binary"),
    ],
)
def test_a_bad_option_raises_at_construction(build, words):
    with pytest.raises(core.ConfigError, match=f"(?s){words}") as caught:
        build()
    assert caught.value.remedy


@each_target
def test_quantize_refuses_them_too(target):
    for bits in (0, 2.5, 33):
        for option in ("weight_bits", "act_bits"):
            with pytest.raises(core.ConfigError, match=option):
                core.quantize(small_cnn(), target, images(1), **{option: bits})
    with pytest.raises(core.ConfigError, match="weight_bitwidth"):
        core.quantize(small_cnn(), target, images(1), weight_bitwidth=4)
    with pytest.raises(core.ConfigError, match=r"(?s)conv\.weight_quant.*Binary"):
        core.quantize(small_cnn(), target, images(1), overrides={"conv.weight_quant": Int(1)})
