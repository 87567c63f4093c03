"""With float scales, a default session gives the model's very bits, and runs all of it on integer kernels."""

import copy
import io

import pytest
import torch
from float_networks import Block, Mobile, Residual, UNet, settled
from models import calibrated
from runtime import initializers, optimized_operators, run_file
from torch import nn

import core
from core import nn as qnn
from core.quant import Fixed, Int, IntBias
from core_plugin_standard import StdONNXManager

IN_FLOAT = {"Conv", "FusedConv", "Gemm", "Add", "Relu", "Sum", "AveragePool", "MaxPool", "ReduceMean"}


def quantized(model, x, **options):
    return calibrated(core.quantize(settled(model), "standard", x[:1], **options), x)


def assert_exact(model, *inputs, **options):
    artifact = core.export(model, "standard", tuple(x[:2] for x in inputs), **options)
    assert artifact.verification.exact
    with torch.no_grad():
        assert torch.equal(run_file(artifact.model, *inputs)[0], model(*inputs))
    return artifact


def test_a_max_pool_with_two_readers_stays_on_codes():
    network, x = (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), Block(4, 6), nn.Conv2d(6, 2, 1)),
        torch.randn(64, 2, 8, 8),
    )
    assert not IN_FLOAT & optimized_operators(assert_exact(quantized(network, x), x).model).keys()


@pytest.mark.parametrize(("network", "channels"), [(Residual, 2), (Mobile, 3), (UNet, 3)])
@pytest.mark.parametrize(("bits", "form"), [(8, "qdq"), (4, "qdq"), (8, "qoperator")])
def test_networks(network, channels, bits, form):
    x = torch.randn(2000, channels, 6, 6)
    artifact = assert_exact(quantized(network(), x[:64], weight_bits=bits, act_bits=bits), x, form=form)
    assert not artifact.report.problems
    assert form == "qoperator" or not IN_FLOAT & optimized_operators(artifact.model).keys()


class Excited(nn.Module):
    def __init__(self, activation, gate):
        super().__init__()
        self.first, self.last, self.activation, self.gate = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1), activation, gate
        self.squeeze = nn.Sequential(nn.Conv2d(8, 2, 1), activation, nn.Conv2d(2, 8, 1))

    def forward(self, x):
        x = self.activation(self.first(x))
        return self.last(x * self.gate(self.squeeze(x.mean((2, 3), keepdim=True))))


@pytest.mark.parametrize(
    ("activation", "gate", "products"),
    [(nn.SiLU(inplace=True), torch.sigmoid, 3), (nn.Hardswish(), nn.Hardsigmoid(), 1)],
)
def test_silu_and_squeeze_and_excitation(activation, gate, products):
    network, x = Excited(activation, gate), torch.randn(500, 3, 6, 6)
    model = quantized(network, x)
    operators = optimized_operators(assert_exact(model, x).model)
    assert (operators["QLinearMul"], operators["QLinearAveragePool"]) == (products, 1)
    assert core.compare(network, model, x).sqnr > 30
    model.train()(x).sum().backward()
    assert model.squeeze[0].weight.grad.any()


def fixed(generator, size):
    scale, zero_point = torch.rand(2, generator=generator).tolist()
    return Int(8, symmetric=False, scale=Fixed(size * (0.5 + scale), zero_point=int(255 * zero_point)))


class Sum(nn.Module):
    def __init__(self, first, second, result):
        super().__init__()
        self.first, self.second = qnn.QuantIdentity(first), qnn.QuantIdentity(second)
        self.add = qnn.QuantEltwiseAdd(output_quant=result)

    def forward(self, a, b):
        return self.add(self.first(a), self.second(b))


@pytest.mark.parametrize("seed", range(4))
def test_a_sum_of_every_two_codes(seed):
    generator = torch.Generator().manual_seed(seed)
    specs = [fixed(generator, size) for size in (0.1, 0.1, 0.2)]
    if seed % 2:  # half of the sums are ties
        specs = [Int(8, symmetric=False, scale=Fixed(scale, zero_point=77)) for scale in (0.1, 0.1, 0.2)]
    a, b = ((torch.arange(256.0) - each.scale.zero_point) * each.scale.values[0] for each in specs[:2])
    model, inputs = Sum(*specs).eval(), torch.meshgrid(a, b, indexing="ij")
    inputs = [x.contiguous() for x in inputs]
    before = model(*inputs)
    StdONNXManager.constrain(model, tuple(inputs))
    assert optimized_operators(assert_exact(model, *inputs).model)["QLinearAdd"] == 1
    assert seed % 2 == 0 or not torch.equal(model(*inputs), before)


POOLS = [(2,), (3, 2, 1), (3, 1, 1, False, False), ((2, 3), 1), (6,), ()]


@pytest.mark.parametrize("window", POOLS, ids=str)
def test_average_pools(window):
    spec = Int(8, symmetric=False, scale=Fixed(0.03, zero_point=101))  # an unchanged scale gives many ties
    pool = (
        qnn.QuantAvgPool2d(*window, output_quant=spec) if window else qnn.QuantAdaptiveAvgPool2d(1, output_quant=spec)
    )
    model, x = nn.Sequential(qnn.QuantIdentity(spec), pool).eval(), torch.randn(500, 20, 6, 6)
    StdONNXManager.constrain(model, x[:2])
    assert optimized_operators(assert_exact(model, x).model)["QLinearAveragePool"] == 1


@pytest.mark.parametrize("inputs", [2000, 20_000])
def test_sums_past_what_float32_holds(inputs):
    model = qnn.QuantLinear(inputs, 8, input_quant=Int(8, signed=False), weight_quant=Int(7), bias_quant=IntBias())
    model.weight.data.uniform_(0.8, 1)
    StdONNXManager.constrain(calibrated(model, x := 0.8 + torch.rand(16, inputs) / 5), x)
    assert (model.input_quant(x).codes() @ model.quant_weight().codes().T).min() > 2**24
    assert_exact(model, x)


def largest_pair(codes):
    rows = [[int(code) for code in row.movedim(0, -1).flatten()] for row in codes]
    return max(abs(sum(row[start : start + 2])) for row in rows for start in range(0, len(row), 2))


def test_training_and_gptq_keep_the_weights_int8():
    x, network = torch.randn(64, 3, 6, 6), Mobile()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data += layer.weight.data.max()  # so that neighbours have one sign
    model = quantized(network, x)
    layers = [
        each for each in model.modules() if isinstance(each, qnn.WeightedLayer) and getattr(each, "groups", 1) == 1
    ]
    scales, codes = zip(*[(each.quant_weight().scale, each.quant_weight().codes()) for each in layers], strict=True)
    core.ptq.gptq(model, [x], progress=False)
    assert all(torch.equal(each.quant_weight().scale, scale) for each, scale in zip(layers, scales, strict=True))
    assert not torch.equal(layers[0].quant_weight().codes(), codes[0])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2):
        assert {largest_pair(each.quant_weight().codes()) for each in layers} <= set(range(100, 129))
        model.train()(x).square().mean().backward()
        optimizer.step()
    stored = initializers(assert_exact(model.eval(), x).model)
    assert {array.dtype.name for name, array in stored.items() if name.endswith("weight.codes")} == {"int8"}


def test_weights_past_the_limit_stay_uint8_and_the_remedy_works():
    model, x = qnn.QuantLinear(16, 4, bias=False, input_quant=Int(8)), torch.randn(8, 16)
    assert "2 to 3 times" in core.check(model, "standard", x).problems[0].message
    model.weight_quant = Int(8, per_channel=True, pair_limit=128)
    assert not core.check(model, "standard", x).problems


@pytest.mark.parametrize("options", [{"symmetric": False}, {"scale": core.quant.Learned()}, {"rounding": "floor"}])
def test_a_limit_that_cannot_be_kept_is_refused(options):
    with pytest.raises(core.ConfigError, match="pair_limit"):
        Int(8, pair_limit=128, **options)


@pytest.fixture(scope="module")
def mobile():
    x = torch.randn(64, 3, 6, 6)
    return quantized(Mobile(), x), x


def test_eval_mode_keeps_its_gradients_and_its_nan(mobile):
    model, x = copy.deepcopy(mobile[0]), mobile[1].clone()
    gradients = [torch.autograd.grad(model.train(mode)(x).sum(), model.stem.weight)[0] for mode in (True, False)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0.02 * float(gradients[0].abs().max()))
    x[1] = torch.nan
    with torch.no_grad():
        assert model(x).isnan().all(1).tolist() == [False, True] + [False] * 62


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*non-leaf")
@pytest.mark.long
def test_copies_and_compiled_code_compute_the_same(mobile):
    model, x = mobile
    torch.save(model, file := io.BytesIO())
    others = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for other in (*others, torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")):
        assert torch.equal(other(x), model(x))


def test_a_new_quantizer_or_layer_is_followed():
    x = torch.randn(64, 8)
    model = quantized(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), x)
    model[1].act_quant = Int(5)
    assert_exact(calibrated(model, x), x)
    replaced = model[1]
    model.set_submodule("1", qnn.QuantReLU(Int(7), return_quant_tensor=True))
    torch.testing.assert_close(core.export(calibrated(model, x), "standard").run(x), model(x))
    assert replaced is not model[1]  # it is still alive


def test_an_override_of_a_replaced_quantizer_holds():
    x = torch.randn(64, 3, 6, 6)
    model = quantized(Mobile(), x, overrides={"blocks.1.body.0.input_quant": Int(4)})
    assert model.blocks[1].body[0].input_quant.form.bits == 4
    assert model.blocks[0].add.output_quant is None
    assert model.blocks[1].add.output_quant is not None


def test_a_sum_that_leads_to_a_norm_stays_float():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.norm, self.c = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), nn.LayerNorm(3), nn.Linear(3, 2)

        def forward(self, x):
            return self.c(self.norm(self.a(x) + self.b(x)))

    assert core.quantize(Block(), "standard", torch.randn(1, 4, 3)).add.output_quant is None
