"""A kind of grid that the core has never met is handled rightly, or refused with a remedy."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
from models import calibrated, po2
from torch import nn

import core
from core.nn import QuantIdentity, QuantLinear, QuantReLU
from core.quant import IntBias, Quantizer
from core.tensor.kinds import KINDS, Kind
from core_plugin_standard import StdONNXManager

RELEASED_TUTORIAL = Path(__file__).parents[1] / "compatibility/stored/v1/acme_target.py"
LEVELS = torch.tensor([-8.0, -4, -2, -1, 1, 2, 4, 8])


class Powers(Kind):
    """Code `i` stands for `LEVELS[i]`."""

    def code_range(self, grid):
        return 0, len(LEVELS) - 1

    def encode(self, grid, x):
        return ((x / grid.scale).clamp(-8, 8)[..., None] - LEVELS).abs().argmin(-1)

    def steps(self, grid, x):
        return LEVELS[self.encode(grid, x)].to(x.dtype)


class ToPowers(Quantizer):
    def grid(self, x, input_grid=None):
        return core.Grid(scale=torch.tensor(1 / 32), bits=3, kind="powers")


@pytest.fixture(autouse=True)
def _third_kind(monkeypatch):
    monkeypatch.setitem(KINDS, "powers", Powers())


def network(place):
    """The new kind is that of the weight or of the input."""
    quants = {"weight": po2(4), "input": po2(8, signed=True, rounding="half_even")} | {place: ToPowers()}
    model = nn.Sequential(
        QuantIdentity(quants["input"], return_quant_tensor=True),
        QuantLinear(16, 8, bias=False, weight_quant=quants["weight"]),
        QuantReLU(po2(8)),
    )
    x = torch.randn(256, 4) @ torch.randn(4, 16) / 16
    return calibrated(model, x), x


def released_tutorial():
    spec = importlib.util.spec_from_file_location("released_acme", RELEASED_TUTORIAL)
    plugin = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plugin)
    return plugin.AcmeManager


each_place = pytest.mark.parametrize("place", ["weight", "input"])


def test_it_trains():
    model, x = network("weight")
    assert set((model[1].quant_weight().value * 32).unique().tolist()) <= set(LEVELS.tolist())
    model.train()(x).sum().backward()
    assert model[1].weight.grad.any()


@each_place
@pytest.mark.parametrize("target", ["standard", "finn", "qonnx", "hls4ml", "dpuv1", "dpuv2", "the released tutorial"])
def test_every_target_refuses_it(target, place):
    model, x = network(place)
    manager = core.targets().get(target) or released_tutorial()
    problems = [each for each in core.check(model, manager, x[:1]).problems if "is powers" in each.message]
    assert [each.layer for each in problems] == (["1"] if place == "weight" else ["0", "1"])
    assert all("`Int`" in each.remedy and each.severity == "error" for each in problems)
    with pytest.raises(core.UnsupportedError, match="is powers"):
        core.export(model, manager, x[:1], verify=False)


def test_a_handler_can_claim_it_and_a_subclass_does_not_inherit_the_claim():
    class Claiming(core.backend.onnx.ONNXBaseHandler):
        handled_layer, grid_kinds = QuantLinear, ("int", "powers")

        def prepare_for_export(self, site):
            self.weight = nn.Buffer(site.weight.value.detach())

        def symbolic_execution(self, x):
            return x @ self.weight.T

    def target(handler):
        others = [each for each in StdONNXManager.handlers if each.handled_layer is not QuantLinear]
        return type("Mine", (StdONNXManager,), {"name": "mine", "handlers": (*others, handler)})

    model, x = network("weight")
    assert core.export(model, target(Claiming), x[:1]).verification.exact
    assert not core.check(model, target(type("Heir", (Claiming,), {})), x[:1]).ok


@each_place
def test_summary_names_it_and_invents_no_accumulator(place):
    model, x = network(place)
    row = core.summary(model, x).layers[1]
    assert (getattr(row, place), row.accumulator_bits) == ("powers", None)
    assert row.bit_operations == 16 * 8 * 3 * (8 if place == "weight" else 4)


@each_place
def test_its_sums_lie_on_no_grid(place):
    model, x = network(place)
    model[1].return_quant_tensor = True
    assert type(model[:2](x)) is torch.Tensor
    model[1].bias, model[1].bias_quant = nn.Parameter(torch.zeros(8)), IntBias()
    with pytest.raises(core.ConfigError, match="IntBias"):
        model(x)


def test_gptq_rounds_to_its_levels():
    model, x = network("weight")
    original = copy.deepcopy(model)
    core.ptq.gptq(model, [x], progress=False)
    wanted = x @ original[1].weight.T
    before, after = ((each[:2](x) - wanted).norm() for each in (original, model))
    assert after < 0.7 * before


@each_place
def test_save_integers_refuses_it(place, tmp_path):
    model, x = network(place)
    with pytest.raises(core.UnsupportedError, match=r"it is powers(.|\n)*`Int`"):
        core.save_integers(model, x[:1], tmp_path / "file")
    assert list(tmp_path.iterdir()) == []
