import itertools
import math
import random

import pytest
import torch
from float_networks import Block, settled
from models import Lambda, calibrated, images, round_trip, snapshot, sqnr
from torch import nn

import core
from core import ptq
from core.nn import QuantLinear
from core.ptq.knapsack import best_options
from core.quant import Fixed, Int


def allocate(model, x, **options):
    return ptq.allocate_bits(model, [x], progress=False, **options)


def widths(model):
    return {path: x.quant_weight().bit_width for path, x in model.named_modules() if getattr(x, "weight_quant", None)}


def network():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), Block(4, 4), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(16, 3)
    return settled(nn.Sequential(*layers))


def tokens():
    return nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).eval()


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_finds_what_trying_everything_does(seed):
    rng = random.Random(seed)
    lists = [
        [(10 ** rng.uniform(-9, 3), [rng.randrange(10**9), rng.randrange(50)]) for _ in range(rng.randint(1, 4))]
        for _ in range(5)
    ]
    every = [
        (sum(x[0] for x in picks), *(sum(x[1][at] for x in picks) for at in (0, 1)))
        for picks in itertools.product(*lists)
    ]
    budgets = [rng.choice(every)[1] - seed % 2, rng.choice(every)[2]]
    least = min((loss for loss, *costs in every if costs[0] <= budgets[0] and costs[1] <= budgets[1]), default=None)
    picks = best_options(lists, budgets)
    found = picks and sum(options[at][0] for options, at in zip(lists, picks, strict=True))
    assert found == (least and pytest.approx(least, rel=1e-3))


def test_the_bits_go_where_the_output_needs_them():
    def forward(m, x):
        return m.large(x) + 1e-3 * m.small(x[:, :30])

    model, x = Lambda(forward, large=QuantLinear(32, 8), small=QuantLinear(30, 8)), torch.randn(32, 32)
    allocate(model, x, choices=[2, 4, 8], max_size_bits=8 * (32 * 8 + 30 * 2) + 16 * 32)
    assert widths(model) == {"large": 8, "small": 2}


@pytest.mark.parametrize(
    ("target", "build", "options"),
    [
        ("standard", network, {}),
        ("standard", network, {"weight_bits": 4, "overrides": {"0.weight_quant": None, "5.weight_quant": Int(6)}}),
        ("standard", tokens, {"act_bits": None}),
        ("standard", tokens, {"dynamic": True, "group_size": 16}),
        ("qonnx", network, {"act_bits": 18}),
        ("qonnx", tokens, {"accumulator_bits": 20}),
    ],
)
def test_the_result_fits_reloads_and_exports(target, build, options):
    original, x = build(), images(32)
    model = core.quantize(original, target, x[:1], **options)
    uniform = core.quantize(original, target, x[:1], **options | {"weight_bits": 5})
    budget = core.summary(uniform).size_bits
    overrides = allocate(model, x, choices=[2, 4, 8], max_size_bits=budget)
    assert core.summary(model).size_bits <= budget
    assert len(set(widths(model).values())) > 1
    ptq.optimize(model, [x], progress=False)
    rebuilt = core.quantize(original, target, x[:1], **options | {"overrides": overrides})
    rebuilt.load_state_dict(model.state_dict())
    assert repr(rebuilt) == repr(model)
    assert all(torch.equal(each(x), model(x)) for each in (rebuilt, round_trip(model)))
    assert sqnr(core.export(model, target).run(x), model(x)) > 30


def test_both_budgets_hold_and_a_pickled_model_still_knows_its_recipe():
    original, x = network(), images(16)
    model = round_trip(calibrated(core.quantize(original, "standard", x[:1]), x))
    uniform = calibrated(core.quantize(original, "standard", x[:1], weight_bits=4), x)
    limits = core.summary(uniform)
    options = {"max_size_bits": limits.size_bits * 2, "max_bit_operations": limits.bit_operations}
    overrides = allocate(model, x, choices=range(2, 9), **options)
    assert core.summary(model).bit_operations <= limits.bit_operations
    assert sqnr(model(x), original(x)) > sqnr(uniform(x), original(x))
    assert all(spec == core.targets()["standard"].recipe.weight_spec(spec.bits) for spec in overrides.values())


def test_only_widths_that_the_target_takes_are_chosen():
    x = images(8)
    model = core.quantize(network(), "dpuv2", x[:1])
    with pytest.warns(UserWarning, match="no layer can take 12 bits"):
        allocate(model, x, choices=[8, 12], max_size_bits=math.pow(10, 9))
    assert set(widths(model).values()) == {8}
    assert core.export(calibrated(model, x), "dpuv2").verification.exact
    before = snapshot(model)
    with pytest.raises(core.UnsupportedError, match=r"none of the widths \[12\]"):
        allocate(model, x, choices=[12], max_size_bits=10**9)
    assert snapshot(model) == before


def test_a_model_that_cannot_be_traced_with_tied_weights_and_odd_names():
    def forward(m, x):
        y = m.first(x) if x.sum() < 1e9 else x
        return getattr(m, "last[0]")(m.tied(y))

    original = Lambda(forward, first=nn.Linear(8, 8), tied=nn.Linear(8, 8), **{"last[0]": nn.Linear(8, 2)})
    original.tied.weight, x = original.first.weight, torch.randn(16, 8)
    model = core.quantize_layers(original, weight_quant=Int(8, per_channel=True))
    overrides = allocate(model, x, choices=[4, 8], max_size_bits=64 * 4 + 16 * 8 + 18 * 32)
    assert widths(model) == {"first": 4, "tied": 4, "last[0]": 8}
    rebuilt = core.quantize_layers(original, weight_quant=Int(8, per_channel=True), overrides=overrides)
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(x), model(x))
    with pytest.raises(core.TraceError):
        allocate(model, x, choices=[4, 8], max_bit_operations=10**9)


def test_the_least_budget_that_the_error_names_works():
    x = torch.randn(8, 6)
    model = core.quantize(tokens(), "standard", x)
    before = snapshot(model)
    with pytest.raises(core.ConfigError, match=r"max_size_bits=\d+") as error:
        allocate(model, x, choices=[3, 8], max_size_bits=10)
    assert snapshot(model) == before
    least = int(error.value.cause.partition("=")[2].rstrip("`."))
    allocate(model, x, choices=[3, 8], max_size_bits=least)
    assert core.summary(model).size_bits == least


def test_it_warns_of_weights_that_are_rounded_already():
    x = torch.randn(64, 6)
    model = calibrated(core.quantize(tokens(), "standard", x, weight_bits=3), x)
    ptq.gptq(model, [x], progress=False)
    with pytest.warns(UserWarning, match="already rounded"):
        allocate(model, x, choices=[3, 4], max_size_bits=10**6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"choices": [4]}, "no budget"),
        ({"choices": 4, "max_size_bits": 1}, "`choices`"),
        ({"choices": [0, 4], "max_size_bits": 1}, "`choices`"),
        ({"choices": [4], "max_size_bits": "1 MB"}, "`max_size_bits`"),
        ({"choices": [4], "max_size_bits": 1, "samples": 0}, "`samples`"),
        ({"choices": [4], "max_size_bits": 10**6}, "no weights whose width"),
    ],
)
def test_bad_calls(options, words):
    with pytest.raises(core.ConfigError, match=words):
        allocate(QuantLinear(4, 4, weight_quant=Int(8, scale=Fixed(0.1))), torch.randn(4, 4), **options)
