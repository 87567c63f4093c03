"""Verification can fail: faulty plugins are caught, and the layer is named."""

import numpy as np
import onnx
import pytest
import torch
from models import Lambda, apply, calibrated, cnn, fixed, images
from torch import nn

import core
from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import Binary, Int

FAULTY = """
import torch
from core.backend import hookimpl
from core_plugin_standard import StdONNXManager
from core_plugin_standard.handlers import ActivationHandler

class Faulty(ActivationHandler):
    def symbolic_execution(self, x):
        if self.site.name != "{layer}":
            return super().symbolic_execution(x)
        grid = self.site.output_grid
        scale = grid.scale * {factor}
        return torch.{rounding}.clamp(grid.min_code, grid.max_code) * scale

class FaultyManager(StdONNXManager):
    name = "faulty"
    handlers = (*StdONNXManager.handlers, Faulty)

@hookimpl
def core_managers():
    return [FaultyManager]
"""


@pytest.mark.parametrize(
    ("layer", "rounding", "factor", "power_of_two"),
    [
        ("inp", "floor(x / scale + 0.5)", 1, True),  # differs on exact ties alone
        ("inp", "floor(x / scale + 0.5)", 1, False),
        ("act", "floor(x / scale + 0.5)", 1, True),
        ("act", "floor(x / scale)", 1, False),
        ("act", "floor(x / scale + 0.49)", 1, False),
        ("act", "round(x / scale)", 2, True),
        ("inp", "round(x / scale)", 1.0001, False),
    ],
)
def test_a_wrong_rounding_or_scale_is_caught(install, tmp_path, layer, rounding, factor, power_of_two):
    install("acme-faulty", FAULTY.format(layer=layer, rounding=rounding, factor=factor))
    model = calibrated(cnn(power_of_two=power_of_two), images())
    with pytest.raises(core.VerificationError, match=rf"^{layer}: on equal inputs") as caught:
        core.export(model, "faulty", images(1), tmp_path / "net.onnx")
    assert caught.value.layer == layer
    assert not (tmp_path / "net.onnx").exists()


def test_the_same_plugin_passes_without_its_fault_and_fails_check_with_it(install):
    install("acme-right", FAULTY.format(layer="act", rounding="round(x / scale)", factor=1).replace("faulty", "right"))
    install("acme-faulty", FAULTY.format(layer="act", rounding="ceil(x / scale)", factor=1))
    assert core.check(cnn(), "right", images()).ok
    assert [problem.layer for problem in core.check(cnn(), "faulty", images()).problems] == ["act"]


@pytest.fixture(scope="module", params=[True, False], ids=["power_of_two", "float"])
def exported(request):
    torch.manual_seed(0)
    model = calibrated(cnn(8, power_of_two=request.param), images())
    return model, core.export(model, "standard")


@pytest.mark.parametrize(
    ("tensor", "change", "layer"),
    [
        ("conv.weight.scale", lambda scale: scale * np.float32(1.01), "conv"),
        ("conv.bias.codes", lambda codes: codes + np.int32(1), "conv"),
        ("conv.weight.codes", lambda codes: codes ^ (np.arange(codes.size) == 5).reshape(codes.shape), "conv"),
        ("head.bias.codes", lambda codes: codes + np.int32(2), "head"),
    ],
)
def test_a_tampered_file_is_caught_at_the_layer_and_not_at_the_quantizer_fused_with_it(exported, tensor, change, layer):
    model, artifact = exported
    (initializer,) = [each for each in artifact.model.graph.initializer if each.name == tensor]
    original = onnx.numpy_helper.to_array(initializer).copy()
    initializer.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(original)), tensor))
    try:
        with pytest.raises(core.VerificationError, match=rf"^{layer}: "):
            core.verify(model, artifact, [images(64)])
    finally:
        initializer.CopyFrom(onnx.numpy_helper.from_array(original, tensor))


def test_codes_that_float_noise_moves_are_reported_and_not_refused():
    """An output scale of twice the accumulator's puts half of all values on a tie, give or take float noise."""
    first = QuantLinear(16, 16, bias=False, input_quant=fixed(0.3, 4), weight_quant=fixed(0.07, 3))
    model = nn.Sequential(first, QuantReLU(fixed(2 * 0.3 * 0.07)), QuantLinear(16, 4), QuantIdentity(fixed(0.01)))
    for form in ("qdq", "qoperator"):
        with pytest.warns(UserWarning, match="^1: float noise decides"):
            result = core.export(model, "standard", torch.randn(4, 16), form=form).verification
        assert not result.exact
        assert result.layers["0"].exact
        assert result.layers["1"].differing > 10
        assert result.layers["1"].max_difference == pytest.approx(2 * 0.3 * 0.07, rel=1e-4)
        assert "float noise" in str(result)


def test_noise_that_a_batch_norm_magnifies_is_still_noise():
    layer, norm = QuantLinear(64, 8, input_quant=fixed(0.03)), nn.BatchNorm1d(8, eps=1e-12)
    layer.bias.data += 300
    norm.running_mean.copy_(layer.bias.detach())
    norm.running_var.fill_(1e-2)
    assert not core.export(nn.Sequential(layer, norm), "standard", torch.randn(4, 64)).verification.exact


def test_the_first_of_two_faulty_layers_is_named(install):
    source = FAULTY.format(layer="", rounding="floor(x / scale + 0.5)", factor=1).replace('!= ""', '== ""')
    install("acme-faulty", source)
    with pytest.raises(core.VerificationError, match=r"^inp: "):
        core.export(calibrated(cnn(8), images()), "faulty", images(64))


def test_multiplying_by_the_reciprocal_is_float_noise(install):
    install("acme-faulty", FAULTY.format(layer="0", rounding="round(x * (1 / scale))", factor=1))
    report = core.check(nn.Sequential(QuantIdentity(fixed(0.037))), "faulty", images())
    assert [problem.severity for problem in report.problems] == ["warning"]


def test_check_warns_where_noise_decides_many_signs():
    def network(**options):
        weights = {"weight_quant": Binary(**options), "bias": False}
        return nn.Sequential(QuantIdentity(Binary()), QuantLinear(64, 64, **weights), QuantIdentity(Binary()))

    (problem,) = core.check(network(), "standard", torch.randn(1, 64)).problems
    assert (problem.layer, problem.severity, "power_of_two=True" in problem.remedy) == ("2", "warning", True)
    assert core.check(network(power_of_two=True), "standard", torch.randn(1, 64)).problems == ()


def test_a_huge_value_excuses_no_other():
    mask = torch.tensor([False, False, True])
    model = Lambda(lambda m, x: m.fc(x).masked_fill(mask, -1e9), fc=QuantLinear(4, 3, input_quant=fixed(0.03)))
    artifact = core.export(model, "standard", torch.randn(2, 4))
    model.fc.bias.data += 0.01
    with pytest.raises(core.VerificationError, match=r"^fc: "):
        core.verify(model, artifact, [torch.randn(8, 4)])


def test_nan_is_never_verified_against_a_number(exported):
    with pytest.raises(core.VerificationError, match=r"^inp: NaN"):
        core.verify(*exported, [images() * torch.nan])
    model = nn.Sequential(nn.BatchNorm1d(2), QuantReLU(fixed(0.1)))
    model[0].running_var[0] = torch.nan
    with pytest.raises(core.UnsupportedError, match=r"^0: its `running_var` holds NaN"):
        core.export(model, "standard", torch.ones(1, 2))


def test_no_element_of_a_large_float_output_fails_by_chance():
    conv = QuantConv2d(3, 32, 3, padding=1, input_quant=fixed(0.3, 4), weight_quant=Int(2), bias=False)
    model = Lambda(lambda m, x: (y := m.conv(x), y.relu(), y + m.mix(y)), conv=conv, mix=nn.Conv2d(32, 32, 1))
    artifact = core.export(model, "standard", torch.randn(1, 3, 32, 32))
    assert not core.verify(model, artifact, [torch.randn(64, 3, 32, 32)]).exact


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_another_order_of_equal_values_is_a_difference(target):
    x = torch.randn(64, 20)
    model = nn.Sequential(QuantIdentity(fixed(1.0, 2)), apply(lambda y: y.topk(3).indices)).eval()
    with pytest.raises(core.VerificationError, match="topk"):
        core.export(model, target, x)
