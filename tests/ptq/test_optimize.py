"""What `optimize` keeps, returns and warns of, and its high effort."""

import copy
import time

import pytest
import torch
from float_networks import Block, settled, smooth_images
from models import calibrated, snapshot, sqnr
from token_networks import Transformer, sentences
from torch import nn

import core
from core import ptq
from core.ptq import learned_rounding, optimization
from core.quant import Int


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(learned_rounding, "STEPS", 40)


def optimized(model, x, **options):
    model = copy.deepcopy(model)
    return model, ptq.optimize(model, x.split(16), progress=False, **options)


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)).eval()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("samples", [1, 2, 8, 32])
def test_little_data_leaves_it_no_worse_than_calibration(bits, samples):
    original, x, new = mlp(), torch.randn(samples, 32), torch.randn(2000, 32)
    model = core.quantize(original, "standard", x[:1], weight_bits=bits)
    best = optimized(model, x)[0]
    assert sqnr(best(new), original(new)) > sqnr(calibrated(model, x)(new), original(new)) - 0.3


@pytest.mark.parametrize(("samples", "words"), [(1, "only calibrated"), (31, "31 samples are too little data")])
def test_it_warns_of_too_little_data(samples, words):
    x = torch.randn(samples, 32)
    with pytest.warns(UserWarning, match=words):
        optimized(core.quantize(mlp(), "standard", x[:1]), x)


@pytest.mark.filterwarnings("error")
def test_the_result_tells_the_sqnr_on_new_data(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    original, x, new = mlp(), sentences(256), sentences(256)
    model, result = optimized(core.quantize(original, "standard", x[:1], weight_bits=3), x)
    assert (result.samples, result.held_out) == (224, 32)
    assert result.sqnr == pytest.approx(sqnr(model(new), original(new)), abs=1)
    (gptq,) = (step for step in result.steps if step.name == "gptq")
    assert gptq.kept
    assert gptq.gain == gptq.after - gptq.before > 1
    assert all(step.name in repr(result) and step.name in result._repr_html_() for step in result.steps)


def test_a_step_that_hurts_is_undone(monkeypatch):
    def harm(feed, progress):
        for layer in feed.layers.values():
            layer.weight.mul_(2)

    original, x = mlp(), torch.randn(64, 32)
    monkeypatch.setattr(optimization, "fit_layers", harm)
    model, result = optimized(core.quantize(original, "standard", x[:1]), x)
    assert not result.steps[-1].kept
    assert result.steps[-1].gain < -10
    with core.unquantized(model):
        torch.testing.assert_close(model(x), original(x))


@pytest.mark.parametrize("act_bits", [8, 3])
def test_the_high_effort_gains_on_new_data_and_exports(act_bits):
    original = settled(nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), Block(8, 8), Block(8, 8)))
    x, new = smooth_images(128), smooth_images(128)
    model = core.quantize(original, "standard", x[:1], weight_bits=3, act_bits=act_bits)
    (normal, _), (high, result) = optimized(model, x), optimized(model, x, effort="high")
    assert result.steps[-1].name == "learned rounding"
    assert sqnr(high(new), original(new)) > sqnr(normal(new), original(new)) + 0.15
    assert all(each.grad is None and each.requires_grad for each in high.parameters())
    assert sqnr(core.export(high, "standard").run(new), high(new)) > 25


@pytest.mark.parametrize("spec", [Int(3, per_channel=True), Int(3, group_size=16, symmetric=False)])
def test_a_model_that_cannot_be_traced_gains_as_much_as_one_that_can(spec):
    original, x, new, found = Transformer(depth=1), sentences(64), sentences(64), {}
    for original.branches in (False, True):
        model = core.quantize_layers(original, weight_quant=spec)
        found[original.branches] = sqnr(optimized(model, x, effort="high")[0](new), original(new))
    assert found[True] > found[False] - 1
    assert found[True] > sqnr(optimized(model, x)[0](new), original(new)) + 0.15


def test_each_block_makes_up_for_those_before_it_without_a_trace():
    original, x = Transformer(branches=True), sentences(64)
    model = core.quantize_layers(original, weight_quant=Int(8, per_channel=True))
    model.layers[0].out.weight_quant = None
    model.layers[0].down.weight_quant = Int(2, scale=core.quant.Fixed(100.0))  # which leaves zeros
    before = sqnr(model(x), original(x))
    ptq.gptq(model, x.split(16), progress=False)
    assert sqnr(model(x), original(x)) > before + 2


def test_a_budget_that_runs_out_keeps_gptqs_result(monkeypatch):
    x = torch.randn(64, 32)
    model = core.quantize(mlp(), "standard", x[:1], weight_bits=3)
    with pytest.warns(UserWarning, match="time ran out after 0 of"):
        late = optimized(model, x, effort="high", time_budget=1e-9)[0]
    assert torch.equal(late(x), optimized(model, x)[0](x))


def test_learning_ends_within_the_budget_on_a_slow_clock(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))
    monkeypatch.setattr(learned_rounding, "STEPS", 10**5)
    x = torch.randn(64, 32)
    optimized(core.quantize(mlp(), "standard", x[:1], weight_bits=3), x, effort="high", time_budget=50)
    assert 40 < next(ticks) < 60


def test_an_interrupt_while_learning_changes_nothing(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    x = sentences(32)
    model = core.quantize_layers(Transformer(branches=True), weight_quant=Int(3), input_quant=Int(4))
    before = snapshot(model)
    monkeypatch.setattr(torch.optim.Adam, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ptq.optimize(model, [x], effort="high", progress=False)
    assert snapshot(model) == before


@pytest.mark.parametrize("options", [{"effort": "max"}, {"time_budget": 0}, {"time_budget": "1h"}])
def test_bad_options(options):
    with pytest.raises(core.ConfigError, match=next(iter(options))):
        ptq.optimize(core.nn.QuantLinear(2, 2), [torch.randn(2, 2)], **options)


def test_large_copies_wait_in_a_file_and_come_back(monkeypatch):
    monkeypatch.setattr("core.quant.snapshot._MOST_IN_MEMORY", 0)
    monkeypatch.setattr(optimization, "reconstruct", lambda *args: 1 / 0)
    x = torch.randn(64, 32)
    model = core.quantize(mlp(), "standard", x[:1], weight_bits=3)
    before = snapshot(model)
    with pytest.raises(ZeroDivisionError):
        ptq.optimize(model, [x], effort="high", progress=False)
    assert snapshot(model) == before


@pytest.mark.parametrize("branches", [False, True])
def test_float_weights_in_a_mapped_file_give_the_same_result(monkeypatch, branches):
    model, x = core.quantize_layers(Transformer(branches=branches, depth=1), weight_quant=Int(3)), sentences(32)
    wanted = optimized(model, x)[0](x)
    monkeypatch.setattr("core.ptq.originals._MOST_IN_MEMORY", 0)
    assert torch.equal(optimized(model, x)[0](x), wanted)


@pytest.mark.parametrize(
    ("samples", "gptq_works", "is_kept"), [(128, True, True), (128, False, False), (64, True, False)]
)
def test_equalization_that_gains_nothing_alone_stays_only_if_gptq_then_gains(monkeypatch, samples, gptq_works, is_kept):
    def doubling(model, *args, **kwargs):
        """By a power of two for all channels, which changes no rounding."""
        layers = [x for x in model.modules() if isinstance(x, nn.Linear)]
        for x, factor in ((layers[0].weight, 2), (layers[0].bias, 2), (layers[1].weight, 0.5)):
            x.mul_(factor)
        for layer in layers:
            getattr(layer.weight_quant, "forget_scale", lambda: None)()
        return True

    original, x = mlp(), sentences(samples)
    monkeypatch.setattr(optimization, "equalize_all", doubling)
    if not gptq_works:
        monkeypatch.setattr(optimization, "fit_layers", lambda *args: None)
    model, result = optimized(core.quantize(original, "standard", x[:1], weight_bits=3, act_bits=None), x)
    assert any(step.kept for step in result.steps if step.name.startswith("equalize")) == is_kept
    growth = model.get_submodule("0").weight.norm() / original[0].weight.norm()
    assert growth.item() == pytest.approx(2 if is_kept else 1, rel=0.2)
