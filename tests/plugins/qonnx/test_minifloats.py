"""`FloatQuant`, in qonnx's executor."""

import pytest
import torch
from qonnx_files import executed

import core
from core.nn import QuantIdentity, QuantLinear
from core.quant import Fixed, Float

NAMES = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1")
FORMS = [{"name": name} for name in NAMES] + [{"exponent_bits": 3, "mantissa_bits": 4, "bias": 5}]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_finite_float16_is_rounded_alike(form, tmp_path):
    x = torch.arange(2**16).to(torch.int16).view(torch.float16)
    layer, x = QuantIdentity(Float(**form, scale=Fixed(0.5))), x[x.isfinite()].float()[None]
    artifact = core.export(layer, "qonnx", x, tmp_path / "net.onnx", verify=False)
    assert [node.op_type for node in artifact.model.graph.node] == ["FloatQuant"]
    assert torch.equal(executed(tmp_path / "net.onnx", x)[0], layer(x))


def test_weights_keep_a_scale_for_each_output():
    layer = QuantLinear(8, 4, weight_quant=Float("e2m1", per_channel=True, power_of_two=True), bias=False)
    layer.input_quant = Float("e3m2", scale=Fixed(0.25))
    artifact = core.export(layer, "qonnx", torch.randn(4, 8))
    assert [node.op_type for node in artifact.model.graph.node].count("FloatQuant") == 2
    assert artifact.verification.exact
