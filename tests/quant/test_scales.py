import numpy as np
import pytest
import torch
from models import calibrated

import core
from core import Grid
from core.nn import QuantIdentity, QuantLinear, QuantReLU
from core.quant import MSE, AbsMax, AbsMean, Int, Learned, MeanSigma, MinMax, Percentile, Quantizer


def weight_on(spec, weight):
    layer = QuantLinear(weight.shape[1], len(weight), weight_quant=spec)
    layer.weight.data = weight
    return layer.quant_weight()


def scale_of(layer):
    return layer.eval().act_quant(torch.zeros(1)).scale.item()


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("rule", "bound"),
    [
        (AbsMax(), lambda w: np.abs(w).max(1)),
        (MinMax(), lambda w: np.abs(w).max(1)),
        (AbsMean(), lambda w: np.abs(w).mean(1)),
        (Percentile(90), lambda w: np.percentile(np.abs(w), 90, axis=1, method="inverted_cdf")),
        (MeanSigma(2), lambda w: np.abs(w.mean(1)) + 2 * w.std(1)),
    ],
)
def test_statistics_equal_numpy(rule, bound, per_channel):
    weight = torch.randn(3, 201) * torch.tensor([[1.0], [5], [0.01]]) + 0.1
    found = weight_on(Int(4, scale=rule, per_channel=per_channel), weight).scale
    expected = bound(weight.numpy().reshape(3 if per_channel else 1, -1)) / 7
    np.testing.assert_allclose(found.flatten(), expected, rtol=1e-5)


def test_an_asymmetric_grid_spans_the_values_and_holds_zero():
    y = weight_on(Int(4, symmetric=False), torch.tensor([[-1.0, 0.0, 2.0]]))
    assert (y.scale.item(), y.zero_point.item(), y.codes().tolist()) == (pytest.approx(0.2), 5, [[0, 5, 15]])
    assert weight_on(Int(4, symmetric=False), torch.tensor([[2.0, 3.0]])).zero_point == 0


@pytest.mark.parametrize(("largest", "scale"), [(7.0, 1.0), (7.1, 2.0), (3.4, 0.5), (7e-9, 2.0**-29)])
def test_a_power_of_two_scale_is_the_smallest_that_clips_nothing(largest, scale):
    assert weight_on(Int(4, power_of_two=True), torch.tensor([[largest, 0.0]])).scale == scale


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("count", [300, 50_000])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_mse_comes_close_to_an_exhaustive_search(bits, count, power_of_two):
    weight, top = torch.randn(1, count) ** 3, 2 ** (bits - 1) - 1
    found = weight_on(Int(bits, scale=MSE(), power_of_two=power_of_two), weight).value
    scales = 2.0 ** np.arange(-8, 7, 1 if power_of_two else 0.05)
    least = min(((weight / s).round().clamp(-top, top) * s - weight).square().mean() for s in scales)
    assert (found - weight).square().mean() <= 1.1 * least


def test_a_percentile_of_sparse_data_is_not_zero():
    weight = torch.zeros(1, 1000)
    weight[0, 0] = 7.0
    assert weight_on(Int(4, scale=Percentile(90)), weight).scale == 1


def test_a_weight_scale_follows_the_weights_in_either_mode():
    layer = QuantLinear(8, 8).eval()
    before = layer.quant_weight().scale
    layer.weight.data *= 4
    assert layer.quant_weight().scale == 4 * before


def test_warm_up_ends_after_100_batches_and_a_running_scale_never_does():
    learned, running = QuantIdentity(Int(8)), QuantIdentity(Int(8, scale=AbsMax()))
    for layer in (learned, running):
        for _ in range(100):
            layer(torch.tensor([127.0]))
        assert scale_of(layer) == 1
        for _ in range(100):
            layer.train()(torch.tensor([254.0]))
    assert (scale_of(learned), scale_of(running)) == (1, pytest.approx(2, rel=1e-3))


@pytest.mark.parametrize("bad", [0.0, torch.nan, torch.inf])
def test_a_useless_training_batch_does_not_ruin_the_scale(bad):
    layer = QuantIdentity(Int(8, scale=AbsMax()))
    for value in (bad, 1.27e-4, bad):
        layer(torch.full((3,), value))
    assert scale_of(layer) == pytest.approx(1e-6)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("start", [1 / 8, 8])
@pytest.mark.parametrize("optimizer", [lambda p: torch.optim.Adam(p, 0.02), lambda p: torch.optim.SGD(p, 0.05, 0.9)])
def test_a_learned_scale_trains_to_the_best_one(optimizer, start, power_of_two):
    x = torch.randn(2000)
    layer = calibrated(QuantIdentity(Int(4, power_of_two=power_of_two)), x * start)
    best = (calibrated(QuantIdentity(Int(4, power_of_two=power_of_two)), x)(x) - x).square().mean()
    assert (layer(x) - x).square().mean() > 10 * best
    steps = optimizer(layer.train().parameters())
    for _ in range(300):
        steps.zero_grad()
        (layer(x) - x).square().mean().backward()
        steps.step()
    assert (layer(x) - x).square().mean() < 1.7 * best
    assert layer.act_quant(x).grid.power_of_two == power_of_two


def test_a_learned_weight_scale_starts_from_the_loaded_weights():
    layer = QuantLinear(1, 1, bias=False, weight_quant=Int(4, scale=Learned(AbsMax())))
    layer.load_state_dict({"weight": torch.tensor([[70.0]])})
    assert layer.eval().quant_weight().scale == 10
    layer.train()(torch.ones(1))
    layer.weight.data *= 2
    assert layer.quant_weight().scale == 10


def test_a_learned_scale_with_a_given_start_needs_no_calibration():
    assert scale_of(QuantIdentity(Int(4, scale=Learned(0.25), power_of_two=True))) == 0.25


def test_weight_decay_does_not_shrink_a_scale():
    layer = calibrated(QuantIdentity(), torch.randn(100)).train()
    before, optimizer = scale_of(layer), torch.optim.SGD(layer.parameters(), 0.1, weight_decay=1.0)
    (0 * layer(torch.randn(100))).sum().backward()
    optimizer.step()
    assert scale_of(layer) == before


def test_a_layer_called_twice_trains_during_warm_up():
    layer, x = QuantReLU(), torch.randn(50, requires_grad=True)
    (layer(x) + layer(3 * x)).sum().backward()
    assert x.grad.abs().sum() > 0


class Halves(Quantizer):
    def grid(self, x, input_grid=None):
        return Grid(scale=torch.tensor(0.5), bits=3, rounding="floor")


def test_a_custom_quantizer_needs_only_a_grid():
    assert QuantIdentity(Halves())(torch.tensor([0.9, 5.0])).tolist() == [0.5, 1.5]
    assert weight_on(Halves(), torch.tensor([[-0.1]])).codes() == -1


def test_forward_is_final():
    with pytest.raises(core.ConfigError, match="Override `grid`"):
        type("Own", (Halves,), {"forward": lambda self, x: x})
