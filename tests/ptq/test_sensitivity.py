import copy
import math

import pytest
import torch
import torch.nn.functional as F
from float_networks import Block, settled
from models import Lambda, calibrated, cnn, fixed, images, round_trip, snapshot, sqnr
from torch import nn

import core
from core import ptq
from core.nn import QuantIdentity, QuantLinear, QuantReLU, TruncQuantAccumulator
from core.quant import Int, IntBias


def rounded(x, step):
    return (x / step).round() * step


def test_each_figure_is_that_of_a_model_with_one_rounding():
    first = QuantLinear(6, 5, input_quant=fixed(0.25), weight_quant=fixed(1 / 16), bias_quant=IntBias())
    last = QuantLinear(5, 3, weight_quant=fixed(1 / 64))
    model, x = nn.Sequential(first, nn.ReLU(inplace=True), QuantIdentity(fixed(0.125)), last), torch.randn(40, 6)
    steps = {"0.input_quant": 0.25, "0.weight_quant": 1 / 16, "0.bias_quant": 1 / 64, "2.act_quant": 0.125}
    steps["3.weight_quant"] = 1 / 64

    def by_hand(*active):
        def q(name, y):
            return rounded(y, steps[name]) if name in active else y

        y = F.linear(q("0.input_quant", x), q("0.weight_quant", first.weight), q("0.bias_quant", first.bias))
        return F.linear(q("2.act_quant", y.relu()), q("3.weight_quant", last.weight), last.bias)

    before = snapshot(model)
    found = ptq.sensitivity(model, x.split(16), progress=False)
    assert snapshot(model) == before
    assert dict(found) == pytest.approx({name: sqnr(by_hand(name), by_hand()) for name in steps}, abs=0.01)
    assert found.sqnr == pytest.approx(sqnr(by_hand(*steps), by_hand()), abs=0.01)
    assert list(found.values()) == sorted(found.values())
    assert sum(found.shares.values()) == pytest.approx(1)
    assert all(name in repr(found) and name in found._repr_html_() for name in steps)


def test_a_large_error_that_the_output_ignores_comes_last():
    def forward(m, x):
        return 1e-4 * m.coarse(x) + m.fine(x)

    model = Lambda(forward, coarse=QuantLinear(8, 4, weight_quant=Int(2)), fine=QuantLinear(8, 4, weight_quant=Int(6)))
    assert list(ptq.sensitivity(model, [torch.randn(16, 8)], progress=False)) == [
        "fine.weight_quant",
        "coarse.weight_quant",
    ]


def test_a_shift_is_measured_on_the_grid_that_it_has_in_the_model():
    model = nn.Sequential(QuantIdentity(fixed(1 / 32), return_quant_tensor=True), TruncQuantAccumulator(5))
    x = torch.rand(50, 4)
    found = ptq.sensitivity(model, [x], progress=False)
    assert next(iter(found.values())) == pytest.approx(sqnr(((x * 32).round() / 8).floor() / 4, x), abs=0.01)


def test_a_layer_that_runs_twice_and_one_that_never_does():
    layer, x = QuantLinear(4, 4, weight_quant=fixed(0.125)), torch.randn(9, 4)
    model = Lambda(lambda m, x: m.fc(m.fc(x).tanh()), fc=layer, idle=QuantLinear(4, 4))
    found = ptq.sensitivity(model, [x], progress=False)
    assert dict(found) == {"fc.weight_quant": pytest.approx(found.sqnr)}
    assert math.isfinite(found.sqnr)


def test_rounded_weights_are_named_since_their_error_is_gone(tmp_path):
    x = images(64)
    model = calibrated(core.quantize(settled(nn.Sequential(Block(2, 8))), "standard", x[:1], weight_bits=4), x)
    assert not ptq.sensitivity(model, [x[:4]], progress=False).already_rounded
    ptq.gptq(model, [x], progress=False)
    found = core.write_report(model, [x[:4]], tmp_path / "page.html")
    assert "0.conv2" in found.already_rounded
    assert "already rounded" in repr(found)
    assert "already rounded" in (tmp_path / "page.html").read_text()


def test_bad_calls():
    x = images()
    for model, batches, words in [
        (cnn(), [x], "neither trained nor calibrated"),
        (calibrated(cnn(), x), [], "no data"),
        (calibrated(cnn(), x), [x * torch.nan], "NaN"),
        (calibrated(cnn(), x), [x[:, :1]], "fails on batch 0"),
        (nn.ReLU(), [x], "no quantizer"),
    ]:
        with pytest.raises(core.CoreError, match=words):
            ptq.sensitivity(model, batches, progress=False)


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_unquantized_gives_the_float_model_and_changes_nothing(target):
    original, x = settled(nn.Sequential(Block(2, 2), nn.Flatten(), nn.Linear(72, 3))), images()
    model = core.quantize(original, target, x[:1], weight_bits=3, act_bits=4)
    with core.unquantized(model):  # it needs no scales
        torch.testing.assert_close(model(x), original(x))
    quantized, before = calibrated(model, x)(x), snapshot(model)
    with pytest.raises(KeyError), core.unquantized(model):  # noqa: PT012
        with core.unquantized(model):
            copies = copy.deepcopy(model), round_trip(model)
        torch.testing.assert_close(model(x), original(x))
        raise KeyError
    assert snapshot(model)[:2] == before[:2]
    assert all(torch.equal(each(x), quantized) for each in (model, *copies))


def test_unquantized_trains_the_weights_and_not_the_scales():
    model, x = nn.Sequential(QuantLinear(4, 4, weight_quant=Int(2)), QuantReLU(Int(2))), torch.randn(8, 4)
    with core.unquantized(model):
        model(x).sum().backward()
    wanted = torch.autograd.grad(F.linear(x, model[0].weight, model[0].bias).relu().sum(), model[0].weight)
    torch.testing.assert_close(model[0].weight.grad, wanted[0])
    assert not model[1].act_quant.calibrated


def test_unquantized_serves_code_that_reads_a_grid():
    layer = QuantIdentity(fixed(1.0), return_quant_tensor=True)
    model, x = Lambda(lambda m, x: (y := m.q(x)).codes() * y.scale, q=layer), torch.randn(8)
    with core.unquantized(model):
        torch.testing.assert_close(model(x), x)
