"""`core.quantize` on structures that are easy to get wrong. With many bits, the result must equal the float model."""

import pytest
import torch
import torch.nn.functional as F
from float_networks import settled
from models import Lambda, calibrated, images, sqnr
from torch import nn
from torch.nn.utils import parametrizations, prune

import core
from core.graph.objects import contents
from core.nn import QuantConv2d, QuantLinear


def build(function):
    layers = {name: nn.Conv2d(2, 2, 3, padding=1) for name in ("conv", "other")}
    layers |= {"bn": nn.BatchNorm2d(2), "bn2": nn.BatchNorm2d(2), "fc": nn.Linear(6, 6), "bn1d": nn.BatchNorm1d(6)}
    model = Lambda(function, **layers)
    model.w, model.b, model.k = (nn.Parameter(torch.randn(shape)) for shape in ((6, 4), (4,), (3, 1, 2, 2)))
    return settled(model)


def faithful(model, x, target="standard"):
    """The quantized model, once it is seen to equal the float one, and to train."""
    inputs = x if isinstance(x, tuple) else (x,)
    result = core.quantize(model, target, x, weight_bits=12, act_bits=12, check=False)  # the most with integer biases
    core.calibrate(result, [inputs], progress=False)
    for found, expected in zip(contents(result(*inputs)), contents(model(*inputs)), strict=True):
        assert type(found) is type(expected)
        assert found is None or sqnr(found, expected) > 40
    next(contents(result.train()(*inputs))).sum().backward()
    return result.eval()


def has_norm(model):
    return isinstance(model.bn, nn.BatchNorm2d)


@pytest.mark.parametrize(
    ("function", "is_folded"),
    [
        (lambda m, x: m.bn(m.conv(x)), True),
        (lambda m, x: m.bn(m.conv(m.bn(m.conv(x)).relu() * 20)), True),
        (lambda m, x: m.bn(y := m.conv(x)).view(y.shape[0], -1), True),
        (lambda m, x: m.bn(y := m.conv(x)) + m.bn2(y), False),
        (lambda m, x: m.bn(y := m.conv(x)) + y, False),
        (lambda m, x: (y := m.conv(x), m.bn(y)), False),
        (lambda m, x: m.bn(m.conv(x)) + m.bn2(m.conv(-x)), False),
        (lambda m, x: m.bn(m.conv(x)) + m.bn(m.other(x)), False),
        (lambda m, x: m.bn(m.conv(x)) + m.conv(x), False),
        (lambda m, x: m.bn(m.conv(x)) * m.conv.weight.sum(), False),
        (lambda m, x: m.bn(m.conv(x)) * m.bn.running_var.sum(), False),
        (lambda m, x: m.bn(m.conv(x).relu()), False),
        (lambda m, x: m.bn(m.fc(x)), False),
    ],
)
def test_a_batch_norm_is_folded_only_where_that_is_the_same(function, is_folded):
    assert has_norm(faithful(build(function), images())) != is_folded


def test_a_norm_over_tokens_is_not_folded_into_a_linear_layer():
    assert isinstance(faithful(build(lambda m, x: m.bn1d(m.fc(x[:, 0]))), images()).bn1d, nn.BatchNorm1d)
    assert isinstance(faithful(build(lambda m, x: m.bn1d(m.fc(x[:, 0, 0]))), images()).bn1d, nn.Identity)


class NormAct(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(2)
        self.act = nn.ReLU6()

    def forward(self, x):
        return self.act(super().forward(x))


@pytest.mark.parametrize("target", ["standard", "finn"])
def test_a_subclass_of_batch_norm(target):
    model = build(lambda m, x: m.other(m.bn(m.conv(x))))
    model.bn = settled(NormAct())
    result = faithful(model, images(), target)
    assert has_norm(result) == (target == "finn")
    assert target == "standard" or result.bn.num_batches_tracked == 1


def test_a_layer_called_twice_on_inputs_of_different_scales():
    model, x = build(lambda m, x: (m.conv(x * 100), m.conv(x / 100))), images(32)
    model.conv.bias.data /= 100
    result = calibrated(core.quantize(model, "standard", x, check=False), x)
    assert min(map(sqnr, result(x), model(x))) > 30


def test_tied_weights_stay_tied():
    model = build(lambda m, x: m.bn(m.other(m.conv(x).relu())))
    model.other.weight = model.conv.weight
    result = faithful(model, images())
    assert has_norm(result)
    core.ptq.optimize(result, [images()], progress=False)
    assert result.other.weight is result.conv.weight
    assert result.other.weight_quant is result.conv.weight_quant
    assert torch.equal(result.conv.weight, model.conv.weight)


def test_an_output_layer_stays_tied_to_the_embedding():
    model = Lambda(
        lambda m, x: F.linear(m.fc(m.embed(x)), m.embed.weight), embed=nn.Embedding(9, 6), fc=nn.Linear(6, 6)
    )
    result = faithful(model.eval(), torch.randint(9, (4, 5)))
    assert result.linear.weight is result.embed.weight


@pytest.mark.parametrize("target", ["standard", "finn"])
def test_joins_of_different_scales_are_the_same_in_training_and_in_eval_mode(target):
    def forward(m, x):
        y = m.conv(x) * 30
        y += m.other(x).relu()
        return m.fc(torch.cat([y, x / 30], 1))

    x = images(32)
    result = calibrated(core.quantize(build(forward), target, x, check=False), x)
    noise = 1e-5 if target == "standard" else 0  # its last layer sums integers in eval mode
    torch.testing.assert_close(result.train()(x), result.eval()(x), rtol=noise, atol=noise)
    assert (result.add.input_quant is not None) == (result.cat.input_quant is not None) == (target == "finn")


@pytest.mark.parametrize("cap", [nn.ReLU6(), F.relu6, lambda x: x.clamp(0, 6), lambda x: F.hardtanh_(x, 0.0, 6.0)])
@pytest.mark.parametrize("target", ["standard", "hls4ml"])
def test_relu6_keeps_its_cap(cap, target):
    model, x = Lambda(lambda m, x: m.cap(m.conv(x)), conv=nn.Conv2d(2, 2, 1), cap=cap), images() * 20
    result = core.quantize(
        model, target, x, overrides={"*.act_quant": core.quant.Int(8, scale=core.quant.Fixed(0.25))}, check=False
    )
    assert calibrated(result, x)(x).max() == 6


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda m, x: x @ m.fc.weight.T, QuantLinear),
        (lambda m, x: F.linear(x, m.fc.weight, bias=m.fc.bias), QuantLinear),
        (
            lambda m, x: F.conv2d(x, m.conv.weight, m.conv.bias, 2, [1]) + F.conv2d(x, m.conv.weight, stride=3).mean(),
            QuantConv2d,
        ),
        (lambda m, x: F.conv2d(x[:, :1], m.k, padding="valid", dilation=2), QuantConv2d),
    ],
)
def test_functional_calls_become_layers_and_their_parameters_keep_their_names(function, layer):
    model = build(function)
    result = faithful(model, images())
    assert any(type(each) is layer for each in result.modules())
    assert dict(result.named_parameters()).keys() >= dict(model.named_parameters()).keys()


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, 6), self.weight).view(x.shape)


def test_a_transposed_weight_keeps_its_layout_in_checkpoints():
    model = nn.Sequential(Transposed()).eval()
    result = faithful(model, images())
    assert isinstance(result[0], QuantLinear)
    assert torch.equal(result.state_dict()["0.weight"], model[0].weight)


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda conv: prune.l1_unstructured(conv, "weight", 0.5)]
)
def test_computed_weights_become_parameters(wrap):
    model = build(lambda m, x: m.bn(m.conv(x)))
    before = wrap(model.conv).weight.detach().clone()
    with pytest.warns(UserWarning, match="weights of conv are computed"):
        result = faithful(model, images())
    assert not has_norm(result)
    assert torch.equal(model.conv.weight, before)


def test_a_computed_weight_leaves_no_dead_parameter():
    with pytest.warns(UserWarning, match="are computed"):
        result = faithful(
            Lambda(lambda m, x: F.linear(x, m.fc.weight * 2, m.fc.bias), fc=nn.Linear(6, 6)).eval(), images()
        )
    assert all(p.grad is not None for p in result.parameters())


def test_a_transposed_tie_and_an_unregistered_layer_stay_in_float_with_a_warning():
    model = build(lambda m, x: m.hidden[0](F.linear(m.fc(x).relu(), m.fc.weight.t())))
    model.hidden = [nn.Linear(6, 6)]
    with pytest.warns(UserWarning, match="weights of linear stay in float"):
        result = faithful(model, images())
    assert sum(isinstance(layer, QuantLinear) for layer in result.modules()) == 1
    with pytest.warns(UserWarning, match="weights of linear stay in float"):
        faithful(Lambda(lambda m, x: model.hidden[0](m.fc(x)), fc=model.fc).eval(), images())


def test_wide_activations_do_not_cost_the_weights_their_scale():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2)).eval(), images()
    assert sqnr(calibrated(core.quantize(model, "standard", x, act_bits=32, check=False), x)(x), model(x)) > 35


def test_layers_of_one_mode_and_stochastic_depth():
    def forward(m, x):
        y = m.bn(m.conv(x))
        if m.training:
            return m.fc(x + y * torch.rand(len(x), 1, 1, 1).round()), m.other(y)
        return m.fc(x + y)

    result = faithful(build(forward), images())
    assert (type(result.fc), type(result.other)) == (QuantLinear, nn.Conv2d)
    assert len(result.train()(images(3))) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(m.conv(x).relu().chunk(2, 1)[0]),
        lambda m, x: [m.fc(part) + other.exp() for part, other in [m.conv(x).relu().split(1, 1)]],
        lambda m, x: (y := m.conv(x).relu(), m.other(F.pad(y, (1, 1))), y.flatten(1)),
        lambda m, x: m.other(input=F.interpolate(m.conv(x).sigmoid(), scale_factor=2)),
        lambda m, x: m.other(F.pad(m.conv(x).relu(), (1, 1), value=-3.0)),
        lambda m, x: m.fc(F.avg_pool2d(x, x.size(2)).expand(-1, -1, -1, 6) + x.mean((2, 3), keepdim=True).tanh()),
        lambda m, x: m.fc(x.relu() - x.relu().roll(1, 0)) + m.fc(m.fc.weight),
        lambda m, x: m.conv(F.adaptive_avg_pool2d(x, (3, None)).clamp(min=0).clamp(max=1)),
    ],
)
@pytest.mark.parametrize("target", ["standard", "finn"])
def test_grids_reach_the_layers_that_need_them_and_nothing_else(function, target):
    faithful(build(function), images(), target)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.attention(x, x, x),
        lambda m, x: m.attention(x[0], x[1], x[1], average_attn_weights=False),
        lambda m, x: m.attention(x, -x, x * 2, attn_mask=torch.ones(4, 4).triu(0).bool(), need_weights=False),
        lambda m, x: m.attention(x, x, x, m.mask[0], attn_mask=m.mask),
    ],
)
def test_attention_is_opened(function, batch_first):
    model = Lambda(function, attention=nn.MultiheadAttention(6, 2, 0.1, batch_first=batch_first)).eval()
    model.attention.in_proj_bias.data.normal_()
    model.mask = torch.randn(8, 4, 4)
    result = faithful(model, torch.randn(4, 4, 6))
    assert result.attention.linear.weight is result.attention.in_proj_weight
    assert type(result.attention.out_proj) is QuantLinear


@pytest.mark.parametrize("name", ["men's", '12"', "a\\x", "class", "a\nb"])
def test_a_name_that_generated_code_cannot_hold_is_refused(name):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    with pytest.raises(core.TraceError, match="Rename"):
        core.quantize(model, "standard", torch.randn(1, 4))
