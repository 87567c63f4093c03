"""A quantizer that would destroy its tensor is left out, or else named. Any other warning fails a test."""

import pytest
import torch
from float_networks import Residual, settled, smooth_images
from torch import nn

import core
from core.graph.batches import Calls
from core.graph.losses import find_losses
from core.nn import QuantIdentity, QuantLinear
from core.quant import Int

pytestmark = pytest.mark.filterwarnings("error")


class Detector(nn.Module):
    def __init__(self, pixels=640):
        super().__init__()
        self.box, self.score, self.pixels = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 2, 1), pixels

    def forward(self, x):
        return torch.cat([self.box(x).sigmoid() * self.pixels, self.score(x).sigmoid()], 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, mask):
        return (self.q(x) @ self.k(x).transpose(1, 2) + mask).softmax(-1) @ self.v(x)


def calibrated(model, target, *inputs, **options):
    quantized = core.quantize(model.eval(), target, tuple(x[:1] for x in inputs), **options)
    core.calibrate(quantized, [inputs], progress=False)
    return quantized.eval()


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_scores_survive_beside_boxes(target):
    model, x = Detector(), torch.randn(32, 3, 4, 4)
    found = core.export(calibrated(model, target, x), target).run(x)
    assert (found - model(x))[:, 4:].abs().max() < 0.05


@pytest.mark.parametrize("target", ["standard", "qonnx"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
def test_scores_survive_beside_a_mask(target, fill):
    model, inputs = Attention(), (torch.randn(32, 6, 8) * 2, torch.full((32, 6, 6), fill).triu(1))
    assert (calibrated(model, target, *inputs)(*inputs) - model(*inputs)).norm() < 0.05 * model(*inputs).norm()


def test_each_verb_names_a_shared_scale_that_the_target_needs():
    x = torch.randn(32, 3, 4, 4)
    model = core.quantize(Detector().eval(), "finn", x[:1])
    for verb in (core.calibrate, core.ptq.optimize, lambda *_, **__: core.export(model, "finn")):
        with pytest.warns(UserWarning, match=r"(?s)cat.input_quant: .*33% of its tensor.*Return the parts separately"):
            verb(model, [x], progress=False)


def test_parts_of_like_size_give_no_warning():
    model, x = Detector(pixels=2), torch.randn(32, 3, 4, 4)
    assert (core.export(calibrated(model, "finn", x), "finn").run(x) - model(x)).abs().max() < 0.1


@pytest.mark.parametrize(("target", "bits"), [("standard", 8), ("standard", 4), ("qonnx", 4), ("dpuv2", 8)])
def test_an_ordinary_network_gives_none(target, bits):
    model, x = settled(Residual()), smooth_images(32)
    assert calibrated(model, target, x, weight_bits=bits, act_bits=bits, check=False)(x).isfinite().all()


def test_a_feature_in_other_units_is_named():
    x = torch.randn(64, 3) * torch.tensor([1e4, 1, 1])
    model = QuantLinear(3, 2, input_quant=Int(8), weight_quant=None)
    model.weight.data[:, 0] /= 1e4
    with pytest.warns(UserWarning, match="input_quant: .*rounds to zero"):
        core.calibrate(model, [x], progress=False)


def test_a_lost_feature_that_nothing_needs_is_not():
    x = torch.randn(64, 3) * torch.tensor([1, 1, 1e-4])
    core.calibrate(model := QuantLinear(3, 2, input_quant=Int(8)), [x], progress=False)
    assert not model.input_quant(x).codes()[:, 2].any()


def test_the_remedy_for_unused_codes_works():
    x, model = torch.rand(64, 1, 8, 8), nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    with pytest.warns(UserWarning, match=r"(?s)0.input_quant: .*8 of its 16 codes.*signed=False"):
        calibrated(model, "finn", x, act_bits=4)
    overrides = {"0.input_quant": Int(4, signed=False, power_of_two=True)}
    mended = calibrated(model, "finn", x, act_bits=4, overrides=overrides)
    assert len(mended.get_submodule("0").input_quant(x).codes().unique()) >= 9
    assert core.export(mended, "finn").verification.exact


def test_warnings_of_one_cause_come_once():
    model = nn.Sequential(*[QuantIdentity(Int(4)) for _ in range(9)])
    with pytest.warns(UserWarning, match="9 layers in all: 0.act_quant, .* and 5 more") as said:
        core.calibrate(model, [torch.rand(64, 4)], progress=False)
    assert len(said) == 1


def test_a_checkpoint_with_a_shared_scale_keeps_it():
    model, x = Detector(pixels=2), torch.randn(32, 3, 4, 4)
    trained = calibrated(model, "qonnx", x, overrides={"cat.input_quant": Int(8)})
    fresh = core.quantize(model, "qonnx", x[:1]).eval()
    assert fresh.cat.input_quant is None
    core.load_checkpoint(fresh, trained.state_dict())
    assert torch.equal(fresh(x), trained(x))


def test_a_pooled_head_on_large_images_that_come_one_by_one():
    model, x = nn.Sequential(nn.AdaptiveAvgPool2d(1), Detector()).eval(), torch.randn(8, 3, 128, 128)
    quantized = core.quantize(model, "finn", x[:1], check=False)
    with pytest.warns(UserWarning, match=r"cat\.input_quant"):
        core.calibrate(quantized, x.split(1), progress=False)


def test_rows_of_a_weight_that_round_to_zero_are_named():
    model, x = QuantLinear(3, 6, bias=False, weight_quant=Int(8)), torch.randn(32, 3)
    model.weight.data[:4] *= 640
    with pytest.warns(UserWarning, match=r"(?s)weight_quant: .*rounds to zero.*per_channel=True"):
        core.calibrate(model, [x], progress=False)
    model.weight_quant = Int(8, per_channel=True)
    core.calibrate(model, [x], progress=False)


def test_values_that_crowd_round_an_offset_are_named():
    model, x = QuantLinear(4, 2, bias=False, input_quant=Int(8), weight_quant=None), 1013 + torch.randn(64, 4)
    model.weight.data -= model.weight.data.mean(1, keepdim=True)
    with pytest.warns(UserWarning, match=r"(?s)input_quant: .*of its codes.*Subtract the mean"):
        core.calibrate(model, [x], progress=False)


@pytest.mark.parametrize(("spec", "runs"), [(Int(4, group_size=32), 0), (Int(8, per_channel=True), 0), (Int(8), 1)])
def test_a_model_whose_formats_can_lose_nothing_is_not_run(spec, runs):
    model, seen = QuantLinear(512, 256, weight_quant=spec).eval(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    with torch.no_grad():
        assert find_losses(model, [*Calls(model, [torch.randn(8, 512)])], is_real_data=True) == []
    assert len(seen) == runs
