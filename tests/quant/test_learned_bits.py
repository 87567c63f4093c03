import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import core
from core import nn as qnn
from core.quant import AbsMax, Fixed, Int, IntBias, Learned, LearnedBits, MinMax, Trunc


def set_width(quantizer, bits):
    quantizer.bit_growth.data.fill_(math.log(bits / quantizer.learned_bits.initial, 4))


def network(bits=None, act_bits=None):
    return nn.Sequential(
        qnn.QuantIdentity(Int(8)),
        qnn.QuantConv2d(1, 2, 3, bias=False, weight_quant=Int(bits or LearnedBits(6))),
        qnn.QuantReLU(Int(act_bits or LearnedBits(5))),
        nn.AvgPool2d(2),
        nn.Flatten(),
        qnn.QuantLinear(8, 3, weight_quant=Int(bits or LearnedBits(4))),
    )


@given(st.integers(2, 8), st.integers(2, 8), st.booleans(), st.booleans(), st.sampled_from([AbsMax, MinMax, Learned]))
def test_at_each_width_it_is_the_quantizer_of_that_width(initial, bits, symmetric, per_channel, rule):
    torch.manual_seed(0)
    options, x = {"symmetric": symmetric, "per_channel": per_channel, "scale": rule}, torch.randn(16, 5) + 0.5
    specs = Int(LearnedBits(initial), **options), Int(bits, **options)
    learning, fixed = (qnn.QuantLinear(5, 3, False, weight_quant=spec, input_quant=spec) for spec in specs)
    fixed.weight = learning.weight
    for quantizer in learning.children():
        set_width(quantizer, bits)
    assert torch.equal(learning(x), fixed(x))
    for layer in (learning, fixed):
        core.calibrate(layer.eval(), [2 * x], progress=False)
    assert torch.equal(learning(x), fixed(x))
    assert learning.quant_weight().bit_width == bits


def test_a_bit_less_doubles_the_step_and_keeps_the_range():
    layer, x = qnn.QuantIdentity(Int(LearnedBits(8), symmetric=False), return_quant_tensor=True), torch.randn(999) + 1
    core.calibrate(layer.eval(), [x], progress=False)
    before = layer(x)
    set_width(layer.act_quant, 6)
    after = layer(x)
    assert after.scale == 4 * before.scale
    assert (after.value - before.value).abs().max() <= 1.5 * after.scale


@pytest.mark.parametrize("rule", [AbsMax(), Fixed(0.05)])
def test_the_gradient_is_the_slope_of_the_error(rule):
    x = torch.rand(100_000) * 4 - 2
    layer, errors = qnn.QuantIdentity(Int(LearnedBits(6), scale=rule)), {}
    for bits in (5, 7, 6):
        set_width(layer.act_quant, bits)
        errors[bits] = (layer(x) - x).square().mean()
    errors[6].backward()
    by_bit = layer.act_quant.bit_growth.grad / (6 * math.log(4))
    assert errors[7] - errors[5] < 2 * by_bit < 0
    if isinstance(rule, AbsMax):  # the squared error is in proportion to 4 ** -bits
        assert by_bit.item() == pytest.approx(-math.log(4) * errors[6].item(), rel=0.01)


def test_the_width_stops_at_its_limit_and_comes_back():
    layer = qnn.QuantLinear(4, 4, weight_quant=Int(LearnedBits(5, min_bits=3, max_bits=6)))
    loss, optimizer = core.BitWidthLoss(layer, torch.ones(1, 4)), torch.optim.SGD(layer.parameters(), 0.01)
    for sign, steps, expected in ((1, 200, 3), (-1, 15, 6), (-1, 200, 6), (1, 15, 3)):
        for _ in range(steps):
            optimizer.zero_grad()
            (sign * loss.weights()).backward()
            optimizer.step()
        assert layer.quant_weight().bit_width == expected


def test_training_spends_bits_where_the_task_needs_them():
    """One output counts a thousand times more than the other. At equal cost, it gets log4(1000) = 5 bits more."""
    model = nn.ModuleList(qnn.QuantIdentity(Int(LearnedBits(6, max_bits=12), scale=AbsMax())) for _ in range(2))
    model.forward = lambda x: [layer(x) for layer in model]
    x = torch.rand(1, 4096)
    costs, optimizer = core.BitWidthLoss(model, x), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        fine, coarse = ((y - x).square().mean() for y in model(x))
        (1000 * fine + coarse + 1e-3 * costs.activations()).backward()
        optimizer.step()
    fine, coarse = (layer.act_quant.width() for layer in model)
    assert 4 <= fine - coarse <= 6


def test_the_losses_weigh_by_size_and_by_operations():
    model, x = network(), torch.randn(3, 1, 6, 6)
    loss = core.BitWidthLoss(model, x)
    assert not model[0].act_quant.calibrated
    for first, act, last in ((6, 5, 4), (3, 7, 8)):
        for quantizer, bits in (
            (model[1].weight_quant, first),
            (model[2].act_quant, act),
            (model[5].weight_quant, last),
        ):
            set_width(quantizer, bits)
        assert loss.weights().item() == pytest.approx((18 * first + 24 * last) / 42)
        assert loss.activations().item() == pytest.approx((36 * 8 + 32 * act) / 68)
        assert loss.operations().item() == pytest.approx((288 * 8 * first + 24 * 32 * last) / 312)
    model[3] = qnn.QuantAvgPool2d(2)  # its sums have two bits more
    operations = core.BitWidthLoss(model, x).operations()
    assert operations.item() * 312 == pytest.approx(core.summary(model, x).bit_operations)
    operations.backward()
    assert model[2].act_quant.bit_growth.grad.item() == pytest.approx(24 * 8 / 312 * 7 * math.log(4))


def test_frozen_widths_stand_still_under_an_earlier_optimizer():
    model, x = network(), torch.randn(3, 1, 6, 6)
    loss, optimizer = core.BitWidthLoss(model, x), torch.optim.Adam(model.parameters(), 0.1)
    (model(x).sum() + loss.weights()).backward()
    optimizer.step()
    loss.freeze()
    before = loss.weights().item()
    for _ in range(10):  # its momentum moves the parameter on
        optimizer.zero_grad()
        (model(x).sum() + loss.weights()).backward()
        optimizer.step()
    assert model[1].weight_quant.bit_growth.grad == 0  # not None, for DistributedDataParallel
    assert model[1].weight_quant.bit_growth.abs() > 0.3
    assert loss.weights() == before
    loss.freeze(False)
    assert loss.weights() == before
    assert torch.autograd.grad(loss.weights(), model[1].weight_quant.bit_growth)[0] > 0


def test_freezing_outlasts_a_checkpoint_an_average_and_calibration():
    model, x = network(), torch.randn(3, 1, 6, 6)
    set_width(model[1].weight_quant, 3)
    earlier = copy.deepcopy(model.state_dict())
    core.BitWidthLoss(model, x).freeze()
    average = {key: 0.9 * earlier[key] + 0.1 * value for key, value in model.state_dict().items()}
    for state in (model.state_dict(), average):
        resumed = network()
        resumed.load_state_dict(state)
        core.ptq.optimize(resumed, [x], progress=False)
        set_width(resumed[1].weight_quant, 7)
        assert resumed[1].quant_weight().bit_width == 3


def test_a_checkpoint_loads_under_other_limits():
    def layer(**limits):
        return qnn.QuantLinear(4, 4, weight_quant=Int(LearnedBits(6, **limits)))

    saved, wider, tighter = layer(), layer(max_bits=10), layer(min_bits=4)
    set_width(saved.weight_quant, 3)
    wider.load_state_dict(saved.state_dict())
    with pytest.warns(UserWarning, match="saved at 3 bits, and the model's limits make that 4"):
        tighter.load_state_dict(saved.state_dict())
    assert [each.quant_weight().bit_width for each in (wider, tighter)] == [3, 4]


def test_the_loss_notices_a_replaced_quantizer():
    model = network()
    loss = core.BitWidthLoss(model, torch.randn(3, 1, 6, 6))
    model[1].weight_quant = Int(LearnedBits(8))
    with pytest.raises(core.ConfigError, match="replaced after the loss was built"):
        loss.weights()


def test_a_truncation_learns_its_width():
    x = qnn.QuantReLU(Int(8, scale=Fixed(1.0)), return_quant_tensor=True)(torch.arange(256.0))
    layer = qnn.TruncQuantAccumulator(LearnedBits(6), return_quant_tensor=True)
    set_width(layer.act_quant, 3)
    y = layer(x)
    assert torch.equal(y.codes(), x.codes() >> 5)
    (y.value - x.value).square().sum().backward()
    assert layer.act_quant.bit_growth.grad < 0


def test_the_widths_are_saved_and_loaded():
    model, x, file = network(), torch.randn(3, 1, 6, 6), io.BytesIO()
    set_width(model[1].weight_quant, 3)
    core.calibrate(model.eval(), [x], progress=False)
    torch.save(model, file)
    fresh = network().eval()
    fresh.load_state_dict(model.state_dict())
    for twin in (fresh, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(x), model(x))
        assert "now 3 bits" in repr(twin[1])
    with pytest.raises(core.ConfigError, match="saved with scale=learned, learned_bits=True"):
        network(6).load_state_dict(model.state_dict())
    fresh.load_state_dict({key: value for key, value in model.state_dict().items() if "_quant." not in key})
    assert fresh[1].quant_weight().bit_width == 6


def test_quantize_takes_learned_widths():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(16, 4)
    result = core.quantize(model, "finn", x, weight_bits=LearnedBits(8), act_bits=LearnedBits(6))
    set_width(result[2].weight_quant, 3)
    core.ptq.optimize(result, [x], progress=False)
    assert [row.weight[:4] for row in core.summary(result, x).layers if row.weight] == ["int8", "int3"]


def test_check_warns_of_widths_that_the_target_would_refuse():
    def warnings(model):
        report = core.check(model, "finn", torch.randn(1, 1, 6, 6))
        assert report.ok
        return [each.layer for each in report.problems if "reach their `max_bits`" in each.message]

    assert warnings(network(4, LearnedBits(4, max_bits=10)))[:1] == ["2"]
    assert warnings(network(4, LearnedBits(4, max_bits=6))) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_it_compiles():
    torch.compiler.reset()
    model, x = network(), torch.randn(3, 1, 6, 6)
    core.calibrate(model, [x], progress=False)
    compiled = torch.compile(model, backend="aot_eager")
    for bits in (6, 3):
        set_width(model[1].weight_quant, bits)
        results = compiled(x), model(x)
        assert torch.equal(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), model[1].weight_quant.bit_growth) for y in results)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LearnedBits(1), "from 2 to 32"),
        (lambda: LearnedBits(4.5), "from 2 to 32"),
        (lambda: LearnedBits(4, min_bits=5), "a width from 5 to 8"),
        (lambda: LearnedBits(4, minimum=2), "no option `minimum`"),
        (lambda: IntBias(LearnedBits(8)), "cannot be learned"),
        (lambda: Trunc(LearnedBits), "LearnedBits\\(initial\\)"),
        (lambda: Int(LearnedBits(8), symmetric=False, scale=Fixed(1.0)), "cannot follow a learned width"),
        (lambda: core.BitWidthLoss(network(4, 4)), "none of its bit widths is learned"),
        (
            lambda: core.BitWidthLoss(network(4), torch.ones(1, 1, 6, 6)).weights(),
            "no learned width bears on its weights",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(core.ConfigError, match=message):
        call()
