"""Equalization, GPTQ and bias correction, measured on data that they did not see."""

import copy
import gc
import importlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from float_networks import Residual, settled, smooth_images
from models import Lambda, calibrated, fixed, snapshot, sqnr
from torch import nn

import core
from core import ptq
from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import MSE, Binary, Int, Learned, MinMax, Percentile, Quantizer, Ternary

lattice = importlib.import_module("core.ptq.weight_rounding")  # `ptq.gptq` is the function

METHODS = [ptq.optimize, ptq.equalize, ptq.gptq, ptq.correct_bias]
QUIET = {"progress": False}


def without_quantizers(model):
    model = copy.deepcopy(model)
    for layer in list(model.modules()):
        for name, child in list(layer.named_children()):
            if isinstance(child, Quantizer):
                setattr(layer, name, None)
    return model


def quantized(model, target="standard", **options):
    return core.quantize(model, target, smooth_images(1), check=False, **options)


def test_the_first_pass_is_gptq_as_its_paper_gives_it():
    x = torch.randn(2, 400, 150, dtype=torch.float64) @ torch.randn(150, 150, dtype=torch.float64)
    matrix, weight = x.mT @ x + 50 * torch.eye(150), torch.randn(2, 150, 3, dtype=torch.float64) * 3
    found = lattice.nearest_in_turn(weight, torch.linalg.cholesky(matrix, upper=True), lambda x, _: x.round())
    for group in range(2):  # one input at a time, with the inverse of what is left
        left = weight[group].clone()
        for last in reversed(range(150)):
            inverse = matrix[group, : last + 1, : last + 1].inverse()
            left[: last + 1] -= inverse[:, last, None] * (left[last] - left[last].round()) / inverse[last, last]
        assert torch.equal(found[group], left.round())
    before = lattice.cost(found, weight, matrix)
    lattice.refine(found, weight, matrix, lambda x, _: x.round())
    assert (lattice.cost(found, weight, matrix) <= before).all()
    assert lattice.cost(found, weight, matrix).sum() < before.sum()


LAYERS = {
    "linear": lambda: nn.Sequential(nn.Flatten(2), nn.Linear(36, 8)),
    "conv": lambda: nn.Conv2d(4, 8, 3, padding=1),
    "strided": lambda: nn.Conv2d(4, 8, (3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 2), bias=False),
    "reflect": lambda: nn.Conv2d(4, 8, 3, padding="same", padding_mode="reflect"),
    "grouped": lambda: nn.Conv2d(4, 8, 3, groups=2),
    "depthwise": lambda: nn.Conv2d(4, 16, 3, groups=4),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 8, 4, stride=2, padding=3, groups=2)),
    "twice": lambda: Lambda(lambda m, x: m.conv(x) + m.conv(x.flip(1) * 2), conv=nn.Conv2d(4, 8, 3)),
    "untraceable": lambda: Lambda(lambda m, x: m.conv(x if x.sum() > 0 else -x), conv=nn.Conv2d(4, 8, 3)),
}


def gain_of_gptq(model, spec):
    result, x = core.quantize_layers(model, weight_quant=spec), smooth_images(64, 4)
    before = sqnr(result(x), model(x))
    ptq.gptq(result, smooth_images(256, 4).split(100), **QUIET)
    return sqnr(result(x), model(x)) - before


@pytest.mark.parametrize("name", LAYERS)
def test_gptq_lowers_the_error_of_each_kind_of_layer(name):
    assert gain_of_gptq(LAYERS[name](), Int(4, per_channel=True)) > 3


@pytest.mark.parametrize(
    "spec",
    [
        Int(4),
        Int(4, symmetric=False, per_channel=True),
        Int(4, power_of_two=True),
        Int(3, scale=Learned(), per_channel=True),
        Int(4, rounding="floor"),
        Int(4, scale=Percentile(99)),
        fixed(0.03, 4),
        Binary(per_channel=True),
        Ternary(scale=Learned()),
    ],
    ids=repr,
)
def test_gptq_lowers_the_error_in_each_format(spec):
    assert gain_of_gptq(LAYERS["conv"]().eval(), spec) > 3


def test_gptq_never_raises_a_layers_error():
    assert gain_of_gptq(LAYERS["conv"](), Int(2, scale=core.quant.AbsMean())) > -0.1


@pytest.mark.parametrize("has_bias", [True, False])
def test_bias_correction_removes_the_mean_error(has_bias):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, bias=has_bias), nn.BatchNorm2d(4)
    )
    result, x = core.quantize_layers(settled(model), weight_quant=Int(3)), smooth_images(64)
    weights = result[2].weight.clone()
    assert (result(x) - model(x)).mean((0, 2, 3)).abs().max() > 1e-2
    ptq.correct_bias(result, x.split(20), **QUIET)
    assert (result(x) - model(x)).mean((0, 2, 3)).abs().max() < 1e-5
    assert torch.equal(result[2].weight, weights)


def unbalanced(first, second):
    """The same function, with channels whose ranges lie far apart."""
    factors = torch.logspace(-1.5, 1.5, len(first.weight))
    first.weight.data *= factors.view(-1, *[1] * (first.weight.dim() - 1))
    first.bias.data *= factors
    is_depthwise = getattr(second, "groups", 1) > 1
    second.weight.data.view(1 if is_depthwise else len(second.weight), len(factors), -1).div_(factors[:, None])


@pytest.mark.parametrize("target", ["standard", "hls4ml"])
@pytest.mark.parametrize(
    "rest",
    [
        lambda: [nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)],
        lambda: [nn.LeakyReLU(), nn.Conv2d(8, 8, 3, groups=8)],
        lambda: [nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(128, 4)],
    ],
)
def test_equalization_mends_channels_of_very_different_ranges(rest, target):
    model, x = nn.Sequential(nn.Conv2d(2, 8, 3), *rest()).eval(), smooth_images(64)
    unbalanced(model[0], model[-1])
    result = quantized(model, target)
    before = sqnr(calibrated(result, x)(x), model(x))
    ptq.equalize(result, [x], **QUIET)
    assert sqnr(without_quantizers(result)(x), model(x)) > 100
    with pytest.raises(core.NotCalibratedError):
        result(x)
    assert sqnr(calibrated(result, x)(x), model(x)) > before + 10


@pytest.mark.parametrize(
    "between",
    [
        lambda m, y: F.relu6(y),
        lambda m, y: y + 1,
        lambda m, y: y.flip(1),
        lambda m, y: y.transpose(1, 2),
        lambda m, y: y + y.mean(1, keepdim=True),
        lambda m, y: y * y,
        lambda m, y: F.pad(y, (1, 1), value=1.0),
        lambda m, y: y.relu() + m.second(y),
        lambda m, y: y + m.third.bias.view(-1, 1, 1),
        lambda m, y: y + m.third(y.relu()),
        lambda m, y: m.fc(y),
        lambda m, y: m.norm(m.third(y)).relu() + y,
    ],
)
def test_equalization_never_changes_the_float_function(between):
    layers = {"first": nn.Conv2d(2, 4, 3), "second": nn.Conv2d(4, 4, 1), "third": nn.Conv2d(4, 4, 1)}
    layers |= {"fc": nn.Linear(4, 4), "norm": nn.BatchNorm2d(4)}
    model, x = settled(Lambda(lambda m, x: m.second(between(m, m.first(x))), **layers)), smooth_images(16) * 5
    unbalanced(model.first, model.second)
    result = core.quantize_layers(model, weight_quant=Int(4), input_quant=Int(4))
    ptq.equalize(result, [x], **QUIET)
    assert sqnr(without_quantizers(result)(x), model(x)) > 90


def test_optimize_rescales_nothing_that_other_code_may_read():
    def forward(m, x):
        y = m.first(x).relu()
        return (m.second(y), y) if m.training else m.second(y)

    model, x = Lambda(forward, first=nn.Conv2d(2, 8, 3), second=nn.Conv2d(8, 2, 1)), smooth_images(16)
    unbalanced(model.first, model.second)
    for result in (quantized(model), core.quantize_layers(model, weight_quant=Int(8), input_quant=Int(8))):
        ptq.optimize(result, [x], **QUIET)
        assert sqnr(result(x)[1], model(x)[1]) > 25


def test_equalization_leaves_fixed_scales_alone():
    model = nn.Sequential(QuantLinear(6, 8, input_quant=Int(8)), QuantReLU(fixed(0.1)), QuantLinear(8, 2))
    unbalanced(model[0], model[2])
    before = model[0].weight.clone()
    ptq.equalize(model, [torch.randn(8, 6)], **QUIET)
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("target", ["standard", "finn"])
def test_optimize_beats_calibration_alone(target):
    model, x, unseen = settled(Residual()), smooth_images(128), smooth_images(64)
    result = quantized(model, target, weight_bits=4).train()
    before = sqnr(calibrated(copy.deepcopy(result), x)(unseen), model(unseen))
    parameters = list(result.parameters())
    ptq.optimize(result, ((batch, None) for batch in x.split(50)), **QUIET)
    assert result.training
    assert all(a is b for a, b in zip(result.parameters(), parameters, strict=True))
    assert sqnr(result.eval()(unseen), model(unseen)) > before + 6


def test_batches_that_the_cache_cannot_pause_give_the_same_result():
    x, results = smooth_images(24), []
    model = quantized(settled(Residual()), weight_bits=4)
    for cache_bytes in (x.nbytes, 4 * x.nbytes, 1 << 30):
        results.append(copy.deepcopy(model))
        ptq.optimize(results[-1], x.split(8), cache_bytes=cache_bytes, **QUIET)
    assert snapshot(results[0])[0] == snapshot(results[1])[0] == snapshot(results[2])[0]


def live_bytes():
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta]
    tensors = filter(torch._C._has_storage, tensors)  # torch 2.9 leaves some without
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def test_memory_stays_within_the_cache_however_many_batches_come(monkeypatch):
    def peak(count):
        gc.collect()
        peaks = []
        model = nn.Sequential(QuantConv2d(2, 8, 1), nn.ReLU(), QuantConv2d(8, 2, 1))
        solve = lattice.nearest_in_turn
        with monkeypatch.context() as patch:
            patch.setattr(lattice, "nearest_in_turn", lambda *args: peaks.append(live_bytes()) or solve(*args))
            with pytest.warns(UserWarning, match="only the first 16 batches"):
                ptq.optimize(model, (torch.randn(8, 2, 32, 32) for _ in range(count)), cache_bytes=1 << 20, **QUIET)
        return max(peaks)

    gc.collect()
    start = live_bytes()
    assert max(peak(20), peak(200)) - start < 2 * (1 << 20)  # 200 batches alone take 12.5 MiB


def test_batches_beyond_the_cache_still_set_the_scales():
    model = nn.Sequential(QuantIdentity(Int(8, scale=MinMax())), QuantLinear(4, 4))
    with pytest.warns(UserWarning, match="only the first 1 batches"):
        ptq.optimize(model, [torch.rand(8, 4), torch.rand(8, 4), torch.full((1, 4), 127.0)], cache_bytes=0, **QUIET)
    assert model[0].act_quant.scale == 1


@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_at_any_point_leaves_the_model_as_it_was(method):
    x = smooth_images(8)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1)
    )
    model = calibrated(quantized(settled(model), "finn", weight_bits=4), x).train()
    before = snapshot(model)

    class Interrupt(torch.overrides.TorchFunctionMode):
        def __init__(self, at):
            super().__init__()
            self.calls, self.at = itertools.count(), at

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if next(self.calls) == self.at:
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    changed = copy.deepcopy(model)
    with Interrupt(None) as counting:
        method(changed, [x], **QUIET)
    total = next(counting.calls)
    assert snapshot(changed)[0] != before[0]
    for share in (0.3, 0.6, 0.9):
        with pytest.raises(KeyboardInterrupt), Interrupt(int(total * share)):
            method(model, [x], **QUIET)
        assert snapshot(model) == before


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no data"),
        ([torch.ones(2, 6), torch.full((2, 6), torch.nan)], "NaN"),
        ([torch.ones(2, 6), torch.ones(2, 5)], r"\(2, 5\)"),
    ],
)
def test_bad_data_raises_and_changes_nothing(method, batches, message):
    model = calibrated(
        nn.Sequential(QuantLinear(6, 6, input_quant=Int(8)), QuantReLU(), QuantLinear(6, 2)), torch.randn(4, 6)
    )
    before = snapshot(model)
    with pytest.raises(core.CalibrationError, match=message):
        method(model, batches, **QUIET)
    assert snapshot(model) == before


@pytest.mark.parametrize("method", [ptq.gptq, ptq.correct_bias])
def test_scales_must_be_set_first(method):
    with pytest.raises(core.NotCalibratedError, match=r"^0\.input_quant"):
        method(nn.Sequential(QuantLinear(6, 2, input_quant=Int(8))), [torch.ones(2, 6)], **QUIET)


def test_inputs_that_never_vary_and_the_callers_modes_do_no_harm():
    model = nn.Sequential(QuantLinear(6, 4, weight_quant=Int(4, scale=Learned())), QuantReLU(), QuantLinear(4, 2))
    with torch.inference_mode(), torch.autocast("cpu"):
        ptq.optimize(model, [torch.zeros(1, 6)], **QUIET)
    model(torch.randn(4, 6)).sum().backward()
    assert all(p.isfinite().all() and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("rule", [Percentile(99), MSE()])
def test_streaming_calibration_by_a_given_rule(rule):
    x = torch.randn(2_000_000).square()
    model = QuantReLU(Int(4, scale=MinMax()))
    core.calibrate(model, x.split(300_000), scale=rule, **QUIET)
    steps = torch.linspace(0.2, 1, 81)
    errors = torch.stack([((x[::10] / step).round().clamp(max=15) * step - x[::10]).square().sum() for step in steps])
    expected = x.quantile(0.99) / 15 if isinstance(rule, Percentile) else steps[errors.argmin()]
    assert model.act_quant.scale.item() == pytest.approx(expected.item(), rel=0.06)


def test_progress_bars(capsys):
    ptq.optimize(nn.Sequential(QuantLinear(6, 6), QuantReLU(), QuantLinear(6, 2)), [torch.randn(4, 6)] * 3)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("Equalizing: 100%", "Calibrating: 100%", "3/3", "GPTQ: 100%", "2/2"))
