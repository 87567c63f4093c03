import copy

import pytest
import torch
from models import Lambda, cnn, fixed, images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core
from core.nn import QuantEltwiseAdd, QuantIdentity, QuantLinear, QuantReLU
from core.quant import MSE, AbsMax, AbsMean, Int, Learned, MeanSigma, MinMax, Percentile


def scale_after(batches, rule=AbsMax, layer=None):
    layer = layer or QuantIdentity(Int(8, scale=rule))
    core.calibrate(layer, batches, progress=False)
    return layer.eval().act_quant(torch.zeros(1)).scale.item()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.add = QuantEltwiseAdd(output_quant=Int(8, scale=AbsMax()))

    def forward(self, a, b, gain=1):
        return self.add(a * gain, b)


X, LABELS = torch.tensor([[1.0], [-127.0], [3.0]]), torch.tensor([900, 901, 902])


@pytest.mark.parametrize(
    "batches",
    [
        X,
        X.numpy(),
        X.split(1),
        [X[:0], X],
        [(X, LABELS)],
        [{"input": X, "label": LABELS}],
        [({"input": X}, LABELS)],
        DataLoader(TensorDataset(X, LABELS), batch_size=2),
        (batch for batch in [X]),
    ],
)
def test_forms_of_batches(batches):
    assert scale_after(batches) == 1


@pytest.mark.parametrize(
    ("batch", "scale"), [((X, X), 2), ((X, X, LABELS), 2), (((X, X), LABELS), 2), ({"b": X, "a": X, "gain": 3}, 4)]
)
def test_models_with_several_inputs(batch, scale):
    model = Pair()
    core.calibrate(model, [batch], progress=False)
    assert model.add.output_quant.eval()(X).scale == scale


@pytest.mark.parametrize("rule", [None, AbsMax, AbsMean, Learned, MeanSigma, MinMax, Percentile(95)])
def test_statistics_cover_all_batches_in_any_order(rule):
    batches = [torch.randn(3000) * gain for gain in (1, 100, 0.01)]
    whole = scale_after([torch.cat(batches)], rule)
    assert scale_after(batches, rule) == pytest.approx(whole)
    assert scale_after(batches[::-1], rule) == pytest.approx(whole)


def test_more_data_than_is_kept_gives_exact_extremes_and_close_percentiles():
    batches = [torch.rand(400_000) * gain for gain in (1, 1, 1, 2, 1)]
    batches[1][7] = 127.0
    assert scale_after(batches) == 1
    assert scale_after(batches, Percentile(95)) * 127 == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("rule", [MSE(), Percentile(), Percentile(100), AbsMean(), MeanSigma()])
def test_heavy_tails_give_the_scale_of_all_the_data(rule, per_channel):
    data = torch.distributions.StudentT(3.0).sample((60_000, 64)).relu()
    spec = Int(8, scale=rule, per_channel=per_channel, signed=False)
    layer, whole = QuantIdentity(spec, channels=64), QuantLinear(60_000, 64, weight_quant=spec)
    whole.weight.data = data.T
    core.calibrate(layer, data.split(7000), progress=False)
    found, expected = layer.eval().act_quant(data[:1]).scale, whole.quant_weight().scale
    torch.testing.assert_close(found.flatten(), expected.flatten(), rtol=0.1, atol=0)


@pytest.mark.parametrize("rule", [None, AbsMax, Learned(0.1)])
def test_calibrating_again_gives_the_new_scales(rule):
    layer, x = QuantIdentity(Int(8, scale=rule)), torch.randn(500)
    scale_after([100 * x], layer=layer)
    for parameter in layer.parameters():
        parameter.data += 1
    assert scale_after([x], layer=layer) == scale_after([x], rule) < 0.05


def test_training_keeps_a_calibrated_scale():
    layer = QuantIdentity()
    before = scale_after([torch.randn(99)], layer=layer)
    layer.train()(100 * torch.randn(99))
    assert layer.eval().act_quant(X).scale == before


def interrupted():
    yield 9 * images()
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (lambda: [9 * images(), images() * torch.nan], core.CalibrationError, r"^inp\.act_quant: NaN"),
        (lambda: [9 * images(), images() / 0], core.CalibrationError, "infinity"),
        (lambda: [], core.CalibrationError, "no data"),
        (lambda: [images(0)], core.CalibrationError, "no data"),
        (lambda: [9 * images(), {"pixels": images()}], core.ConfigError, "lacks `input`"),
        (lambda: [images(), images()[:3, :1]], core.CalibrationError, r"batch 1, of \(3, 1"),
        (lambda: None, core.ConfigError, "list of batches"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_a_failure_keeps_the_earlier_scales(batches, error, message):
    model, x = cnn(), images()
    model(x)
    before, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model)(x)
    with pytest.raises(error, match=message):
        core.calibrate(model, batches(), progress=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(x), expected)


def test_infinity_behind_a_fixed_scale_is_still_found():
    with pytest.raises(core.CalibrationError, match="batch 0"):
        core.calibrate(nn.Sequential(QuantIdentity(fixed(1.0)), QuantReLU()), [X / 0], progress=False)


def test_only_scales_change():
    model = Lambda(
        lambda m, x: m.act(m.norm(x.mul_(2))), norm=nn.BatchNorm1d(1), act=QuantReLU(), idle=QuantReLU().eval()
    )
    x = X.clone()
    with pytest.warns(UserWarning, match=r"no data reached idle\.act_quant"):
        core.calibrate(model, [x], progress=False)
    assert (model.norm.num_batches_tracked, model.norm.training, model.idle.training) == (0, True, False)
    assert (model.act.act_quant.calibrated, model.idle.act_quant.calibrated) == (True, False)
    assert torch.equal(x, X)


def test_a_float_model_is_refused():
    with pytest.raises(core.ConfigError, match="no quantizer"):
        core.calibrate(nn.Linear(1, 1), [X])


def test_the_progress_bar(capsys):
    core.calibrate(QuantReLU(), [X, X, X])
    assert "3/3" in capsys.readouterr().err
    core.calibrate(QuantReLU(), [X], progress=False)
    assert capsys.readouterr().err == ""
