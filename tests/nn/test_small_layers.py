"""QuantScaleBias, QuantUpsample, QuantDropout and HadamardClassifier."""

import pytest
import torch
from torch import nn

import core
from core.nn import HadamardClassifier, QuantDropout, QuantIdentity, QuantScaleBias, QuantUpsample
from core.quant import Fixed, Int, IntBias


def quantized(*shape):
    return QuantIdentity(Int(4, scale=Fixed(0.25)), return_quant_tensor=True)(torch.randn(shape))


def trained_norm(kind=nn.BatchNorm2d, **options):
    norm = kind(3, eps=0.1, **options)
    for tensor in (*norm.parameters(), norm.running_mean):
        tensor.data.normal_()
    norm.running_var.uniform_(0.1, 3)
    return norm.eval()


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3), (2, 3, 3, 3), (2, 3, 1, 2, 3)])
def test_scale_bias_is_integer_arithmetic_on_dimension_1(shape, per_channel):
    spec = Int(5, power_of_two=True, per_channel=per_channel)
    options = {"weight_quant": spec, "bias_quant": IntBias(), "return_quant_tensor": True}
    layer, x = QuantScaleBias.from_batch_norm(trained_norm(), **options), quantized(*shape)
    y = layer(x)
    assert layer.quant_weight().shape == (3,)
    assert y.is_valid
    assert torch.equal(
        y.codes().movedim(1, -1), x.codes().movedim(1, -1) * layer.quant_weight().codes() + layer.quant_bias().codes()
    )


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("kind", "shape"), [(nn.BatchNorm1d, (4, 3)), (nn.BatchNorm2d, (4, 3, 2, 3))])
def test_it_computes_what_the_batch_norm_did(kind, shape, affine):
    norm, x = trained_norm(kind, affine=affine), torch.randn(shape)
    layer = QuantScaleBias.from_batch_norm(norm, weight_quant=None).train()
    torch.testing.assert_close(layer(x), norm(x))
    assert layer.weight.requires_grad


def test_per_channel_activations_around_it():
    options = dict.fromkeys(("input_quant", "output_quant"), Int(8, per_channel=True))
    x = torch.randn(32, 3, 3) * torch.tensor([0.01, 1, 100])[:, None]
    torch.testing.assert_close(QuantScaleBias(3, **options)(x).std((0, 2)), x.std((0, 2)), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QuantScaleBias(1)(torch.ones(2, 3)), "1 channels, but got the shape"),
        (lambda: QuantScaleBias(0), "num_features"),
        (lambda: QuantScaleBias.from_batch_norm(nn.LayerNorm(3)), "one of torch's batch norms"),
        (lambda: QuantScaleBias.from_batch_norm(nn.BatchNorm1d(3, track_running_stats=False)), "from each batch"),
        (lambda: QuantScaleBias.from_batch_norm(nn.LazyBatchNorm2d()), "no size yet"),
        (lambda: QuantScaleBias.from_batch_norm(type("Both", (nn.BatchNorm2d,), {"forward": abs})(2)), "of its own"),
        (lambda: QuantUpsample(), "either `size` or `scale_factor`"),
        (lambda: QuantUpsample(scale_factor=2, mode="closest"), "one of nearest"),
        (lambda: QuantDropout(1.5), "a share from 0 to 1"),
        (lambda: HadamardClassifier(6, 9), "up to 8"),
        (lambda: HadamardClassifier(6, 3)(torch.ones(2, 5)), "takes 6 features"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(core.ConfigError, match=message):
        call()


@pytest.mark.parametrize("method", [core.calibrate, core.ptq.optimize])
def test_quantize_turns_the_batch_norms_that_it_cannot_fold(method):
    model = nn.Sequential(
        trained_norm(), nn.ReLU(), nn.Conv2d(3, 3, 1), trained_norm(), nn.ReLU(), trained_norm()
    ).eval()
    x = torch.randn(32, 3, 4, 4)
    result = core.quantize(model, "standard", x, quantize_batch_norm=True).eval()
    method(result, [x], progress=False)
    assert [type(result[i]) for i in (0, 3, 5)] == [QuantScaleBias, nn.Identity, QuantScaleBias]
    assert result[5].quant_bias().is_valid
    assert (result(x) - model(x)).std() < 0.02 * model(x).std()


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_quantize_rounds_the_gains_on_one_scale_and_8_bits_at_least(target):
    model = nn.Sequential(trained_norm(), nn.Conv2d(3, 3, 1)).eval()
    result = core.quantize(model, target, torch.randn(2, 3, 4, 4), weight_bits=2, quantize_batch_norm=True)
    gains = result[0].quant_weight()
    assert (gains.bit_width, gains.scale.numel(), result[1].quant_weight().bit_width) == (8, 1, 2)


def test_a_dead_channel_that_wipes_out_the_other_gains_is_reported():
    norm, x = nn.BatchNorm2d(4).eval(), torch.randn(8, 4, 2, 2) * torch.tensor([0, 1, 1.4, 2]).view(4, 1, 1)
    norm.running_var.copy_(torch.tensor([0, 1, 2, 4]))
    with pytest.warns(UserWarning, match="by about 100%. The largest is 316"):
        QuantScaleBias.from_batch_norm(norm)
    with pytest.warns(UserWarning, match="^0: rounding the batch norm's gains"):
        core.quantize(nn.Sequential(norm), "standard", x, quantize_batch_norm=True)
    mended = QuantScaleBias.from_batch_norm(norm, weight_quant=Int(8, per_channel=True, power_of_two=True))
    torch.testing.assert_close(mended(x), norm(x), rtol=0.01, atol=0)


def test_quantize_keeps_a_classifier_and_rounds_its_input():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), HadamardClassifier(8, 3)).eval(), torch.randn(64, 4)
    result = core.quantize(model, "standard", x)
    core.calibrate(result, [x], progress=False)
    assert core.summary(result).layers[-1].input == "uint8"
    assert (result(x) - model(x)).abs().mean() < 0.02


def test_quantize_warns_of_a_batch_norm_that_has_no_constants():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.warns(UserWarning, match="weights of 1 stay in float"):
        core.quantize(model, "standard", torch.randn(4, 3), quantize_batch_norm=True, check=False)


def test_only_the_nearest_upsampling_keeps_the_grid():
    x = quantized(2, 3, 2, 2)
    y = QuantUpsample(scale_factor=2, return_quant_tensor=True)(x)
    assert torch.equal(y.codes(), x.codes().repeat_interleave(2, 2).repeat_interleave(2, 3))
    smooth = QuantUpsample((3, 5), mode="bilinear", return_quant_tensor=True)
    assert type(smooth(x)) is torch.Tensor
    assert torch.equal(smooth(x), nn.Upsample((3, 5), mode="bilinear")(x.value))
    smooth.output_quant = Int(4)
    assert smooth(x).is_valid


def test_dropout_keeps_or_zeroes_each_code():
    layer, x = QuantDropout(0.75, inplace=True, return_quant_tensor=True), quantized(1000)
    before, y = x.codes(), layer(x)
    assert y.scale == 1
    assert ((y.codes() == before) | (y.codes() == 0)).all()
    assert 0.2 < y.codes().count_nonzero() / before.count_nonzero() < 0.3
    assert torch.equal(layer.eval()(x).codes(), before)


def test_the_hadamard_rows_are_orthogonal_and_balanced():
    weight = HadamardClassifier(64, 64).weight
    assert torch.equal(weight @ weight.T, 64 * torch.eye(64))
    assert weight.sum(1).abs().max() <= (2 * 64) ** 0.5
    assert len(HadamardClassifier(5, 8).weight.unique(dim=0)) == 8
    assert len(HadamardClassifier(64, 10)(torch.rand(1000, 64)).argmax(1).unique()) > 3


def test_the_classifier_treats_each_sample_alone():
    layer, x = HadamardClassifier(12, 5), torch.randn(4, 12)
    x[1] = 0
    y = layer(x.requires_grad_())
    torch.testing.assert_close(y, nn.functional.normalize(x) @ layer.weight.T)
    y.square().sum().backward()
    assert x.grad.isfinite().all()
    assert [name for name, each in layer.named_parameters() if each.grad.any()] == ["scale"]
    assert not HadamardClassifier(12, 5, fixed_scale=True).scale.requires_grad


@pytest.mark.parametrize("scale", [2.0, -0.5])
def test_its_linear_layer_ranks_the_classes_alike(scale):
    layer, x = HadamardClassifier(12, 5, input_quant=Int(16)), torch.randn(20, 12)
    layer.scale.data.fill_(scale)
    core.calibrate(layer.eval(), [x], progress=False)
    assert torch.equal(layer.as_linear()(x).argsort(), layer(x).argsort())
