"""Each format through every verb that involves no target, and the options of `quantize` that choose formats."""

import copy
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from models import Lambda, calibrated, round_trip, sqnr
from torch import nn

import core
from core import nn as qnn
from core.quant import MX, NVFP4, Float, Int, Learned

# The weight's spec, the input's, and the weight's name and bits in `summary`.
FORMATS = {
    "e4m3fn": (Float("e4m3fn", per_channel=True), Float("e5m2"), "e4m3fn per channel", 8 * 40),
    "mxfp4": (MX("e2m1"), MX("e4m3fn"), "e2m1 in groups of 32", 4 * 40 + 2 * 8),
    "nvfp4": (NVFP4(), MX("int8"), "e2m1 in groups of 16", 4 * 40 + 3 * 8),
    "groups": (Int(3, group_size=16, symmetric=False), Int(8, dynamic=True), "uint3 in groups of 16", 3 * 40 + 3 * 35),
    "learned groups": (Int(3, group_size=32, scale=Learned()), Int(8, group_size=8), "int3 in groups of 32", 120 + 64),
    "wrap": (Int(4, overflow="wrap"), Int(10, overflow="wrap"), "int4", 4 * 40),
    "stochastic": (Int(4, rounding="stochastic"), Int(8, rounding="stochastic"), "int4", 4 * 40),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def network(name):
    model = nn.Sequential(nn.Linear(40, 24, bias=False), nn.ReLU(), nn.Linear(24, 4)).eval()
    quantized = core.quantize_layers(model, weight_quant=FORMATS[name][0], input_quant=FORMATS[name][1])
    return model, quantized, torch.randn(600, 8) @ torch.randn(8, 40)


@each_format
def test_it_trains_and_is_saved(name):
    _, model, x = network(name)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 0.01), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((model(x) - x[:, :4]).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.25 * losses[0]
    twin = network(name)[1]
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(x), model.eval()(x))
    assert torch.equal(round_trip(model)(x), model(x))
    with pytest.raises(core.ConfigError, match="the checkpoint was saved with"):
        core.quantize_layers(network(name)[0], weight_quant=Int(4), input_quant=Int(8)).load_state_dict(
            model.state_dict()
        )


@each_format
def test_gptq_gains(name):
    model, quantized, x = network(name)
    quantized[0].input_quant = None
    before = sqnr(calibrated(quantized, x[:300])[0](x[300:]), model[0](x[300:]))
    core.ptq.gptq(quantized, [x[:300]], progress=False)
    assert sqnr(quantized[0](x[300:]), model[0](x[300:])) > before + 3


@each_format
def test_it_is_summarized_reported_and_saved_as_codes(name, tmp_path):
    _, model, x = network(name)
    row = core.summary(calibrated(model, x), x).layers[0]
    assert (row.weight, row.size_bits) == (FORMATS[name][2], 24 * FORMATS[name][3])
    assert (row.accumulator_bits is None) == (name not in ("wrap", "stochastic"))
    core.write_report(model, [x], tmp_path / "report.html")
    assert FORMATS[name][2] in (tmp_path / "report.html").read_text()
    core.save_integers(model, x[:5], tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "np") as file:
        formats = json.loads(file.metadata()["core-quant"])["formats"]

        def decoded(key):
            codes, scale, zero = (file.get_tensor(key + part) for part in ("", "_scale", "_zero_point"))
            if form := formats[key].get("minifloat"):
                codes = codes.view(
                    getattr(ml_dtypes, {"e2m1": "float4_e2m1fn"}.get(form["name"], f"float8_{form['name']}"))
                )
            if block := formats[key].get("block"):
                scale, zero = (each.repeat(block[1], 1)[:, :40] for each in (scale, zero))
            return (codes.astype(np.float32) - zero) * scale

        np.testing.assert_allclose(decoded("0.input") @ decoded("0.weight").T, model[0](x[:5]).detach(), atol=1e-5)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch", "ignore:The .grad attribute"
)
@pytest.mark.long
def test_they_compile_into_one_graph():
    torch.compiler.reset()
    layers = [qnn.QuantLinear(40, 40, weight_quant=w, input_quant=x) for w, x, *_ in list(FORMATS.values())[:-1]]
    limited = qnn.QuantLinear(40, 40, weight_quant=Int(4, accumulator_bits=12), input_quant=Int(4))
    table, attention = (
        qnn.QuantEmbedding(9, 40),
        qnn.QuantMultiheadAttention(40, 2, attention_quant=Int(8, dynamic=True)),
    )
    body, ids = nn.Sequential(table, *layers, limited), torch.randint(9, (5, 3))
    model = calibrated(
        Lambda(lambda m, x: m.attention(*[m.body(x)] * 3)[0], body=body, attention=attention), ids
    ).train()
    twin = copy.deepcopy(model)
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), twin):
        each(ids).square().sum().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)), rtol=1e-3, atol=1e-4)
    drawing = torch.compile(
        qnn.QuantIdentity(Int(4, dynamic=True, rounding="stochastic")), fullgraph=True, backend="aot_eager"
    )
    assert not torch.equal(drawing(table.weight), drawing(table.weight))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn, self.head = nn.Embedding(300, 16), nn.GRU(16, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.rnn(self.table(ids))[0][:, -1])


def test_what_stays_float_is_named_with_the_option_for_it():
    model, ids = Text().eval(), torch.randint(300, (4, 6))
    with pytest.warns(UserWarning, match="stays? in float") as caught:
        core.quantize(model, "standard", ids)
    messages = "\n".join(str(each.message) for each in caught)
    assert all(part in messages for part in ("`recurrent=True`", "`embedding_bits=8`", "table.weight"))
    quantized = core.quantize(model, "standard", ids, embedding_bits=8, recurrent=True, dynamic=True)
    assert (type(quantized.table), type(quantized.rnn)) == (qnn.QuantEmbedding, qnn.QuantGRU)
    longer = torch.randint(300, (3, 20))
    assert 30 < sqnr(quantized(longer), model(longer)) < 70


class OwnGRU(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def test_a_recurrent_layer_that_cannot_be_converted_gets_a_remedy_that_works():
    x, bare = torch.randn(2, 5, 4), nn.GRU(4, 4, batch_first=True).eval()
    with pytest.raises(core.UnsupportedError, match="as a submodule of torch's own class"):
        core.quantize(bare, "standard", x, recurrent=True)
    with pytest.warns(UserWarning, match="as a submodule of torch's own class"):
        core.quantize(nn.Sequential(OwnGRU(4, 4), nn.Linear(4, 2)).eval(), "standard", x, recurrent=True)
    assert type(core.quantize_layers(bare, weight_quant=Int(8))) is qnn.QuantGRU
    held = core.quantize(nn.Sequential(bare).eval(), "standard", x, recurrent=True)
    assert type(held.get_submodule("0")) is qnn.QuantGRU


def test_a_bag_of_embeddings_is_said_to_stay_float():
    model = nn.Sequential(nn.EmbeddingBag(500, 8), nn.Linear(8, 2)).eval()
    with pytest.warns(UserWarning, match="(?s)99% .*In place of `nn.EmbeddingBag`"):
        core.quantize(model, "standard", torch.randint(500, (2, 3)), embedding_bits=8)
    with pytest.warns(UserWarning, match="0 stay in float"):
        core.quantize_layers(model, weight_quant=Int(8), embedding_quant=Int(8))


def test_packed_data_is_refused_by_name():
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    for data in ([packed], [(packed,)], [{"input": packed}]):
        with pytest.raises(core.ConfigError, match="holds a PackedSequence"):
            core.calibrate(qnn.QuantGRU(4, 4, input_quant=Int(8)), data)


def test_a_limit_that_leaves_no_weights_is_named():
    x = torch.rand(16, 64)
    quantized = core.quantize(nn.Sequential(nn.Linear(64, 8)).eval(), "qonnx", x, accumulator_bits=8)
    with pytest.warns(UserWarning, match="`accumulator_bits` has widened"):
        core.calibrate(quantized, [x])


def test_an_embedding_that_calls_the_function_is_converted():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    model, ids = nn.Sequential(Scaled(30, 8, padding_idx=0)), torch.randint(30, (4, 6))
    quantized = core.quantize(model, "standard", ids, embedding_bits=8)
    assert "0.weight" in quantized.state_dict()
    assert 35 < sqnr(quantized(ids), model(ids)) < 70


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({}, ["rnn", "head"]),
        ({"include": ["table", "rnn"]}, ["table", "rnn"]),
        ({"embedding_quant": Int(8), "exclude": "rnn"}, ["table", "head"]),
    ],
)
def test_quantize_layers_takes_embeddings_when_asked(options, converted):
    result = core.quantize_layers(Text(), weight_quant=Int(4), **options)
    assert [name for name, layer in result.named_children() if type(layer).__name__.startswith("Quant")] == converted


def test_weights_alone_follow_an_override_to_float():
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 4)), torch.randn(4, 64)
    options = {"weight_bits": 4, "group_size": 32, "act_bits": None, "overrides": {"1.weight_quant": None}}
    rows = core.summary(core.quantize(model, "standard", x, **options), x).layers
    assert [(row.input, row.weight) for row in rows] == [
        ("int8 in groups of 32", "uint4 in groups of 32"),
        ("float32",) * 2,
    ]
    rows = core.summary(core.quantize(model, "qonnx", x, act_bits=None), x).layers
    assert [row.input for row in rows] == ["float32"] * 2


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("standard", {"group_size": 0}, "quantize: `group_size` cannot be 0"),
        ("standard", {"group_size": 8, "accumulator_bits": 16}, "together with `accumulator_bits`"),
        ("standard", {"act_bits": None, "dynamic": True}, "needs quantized activations"),
        ("standard", {"embedding_bits": 0}, "`embedding_bits` cannot be 0"),
        ("standard", {"recurrent": "yes"}, "a bool"),
        ("finn", {"group_size": 8}, "(?s)for each group.*leave out `group_size`"),
        ("int8", {"dynamic": True}, "(?s)at run time.*Leave out `dynamic=True`"),
    ],
)
def test_bad_options_raise(target, options, message):
    with pytest.raises(core.CoreError, match=message):
        core.quantize(nn.Sequential(nn.Linear(16, 4)), target, torch.randn(2, 16), **options)
