"""Packed weights, dynamic scales, FP8, embeddings and recurrent layers, in a default session of ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from models import Lambda, calibrated, sqnr
from runtime import integer_kernels, operators, optimized_operators, run_file
from torch import nn

import core
from core import nn as qnn
from core.quant import Fixed, Float, Int


def assert_close(artifact, model, *inputs):
    """A code that noise has moved changes a few values, so most must be equal to within that noise."""
    found, wanted = run_file(artifact.model, *inputs)[0], model(*inputs)
    wanted = (wanted if isinstance(wanted, torch.Tensor) else wanted[0]).detach()
    assert (found - wanted).abs().median() <= 2e-6 * wanted.abs().max()
    assert sqnr(found, wanted) > 45


def share_of_float(artifact, model):
    return artifact.model.ByteSize() / sum(4 * x.numel() for x in model.parameters())


@pytest.mark.parametrize(
    ("bits", "size", "share"),
    [(4, 32, 0.18), (2, 64, 0.10), (2, 16, 0.16), (3, 96, 0.18), (8, 128, 0.29), (4, None, 0.16)],
)
def test_weights_alone_run_as_matmul_nbits(bits, size, share):
    model, x = nn.Sequential(nn.Linear(512, 384), nn.ReLU(), nn.Linear(384, 128)).eval(), torch.randn(9, 512)
    quantized = core.quantize(model, "standard", x[:1], weight_bits=bits, group_size=size, act_bits=None)
    artifact = core.export(quantized, "standard")
    assert optimized_operators(artifact.model)["MatMulNBits"] == 2
    assert share_of_float(artifact, model) <= share
    assert_close(artifact, quantized, x)


@pytest.mark.parametrize(
    "weights", [Int(4, group_size=32), Int(2, group_size=32, symmetric=False, signed=True), Int(4, group_size=20)]
)
@pytest.mark.parametrize("inputs", [None, Int(8, dynamic=True, group_size=32)])
def test_a_short_last_group_with_and_without_rounded_inputs(weights, inputs):
    layer, x = qnn.QuantLinear(75, 6, weight_quant=weights, input_quant=inputs).eval(), torch.randn(4, 3, 75)
    artifact = core.export(layer, "standard", x)
    assert operators(artifact.model)["MatMulNBits"] == (weights.group_size == 32)
    assert_close(artifact, layer, x)


@pytest.mark.parametrize(("bits", "share", "form"), [(4, 0.16, "qdq"), (2, 0.10, "qoperator")])
def test_narrow_weights_are_packed_and_still_run_on_integer_kernels(bits, share, form):
    layers = nn.Conv2d(63, 95, 3), nn.ReLU(), nn.Flatten(), nn.Linear(380, 101)
    model, x = nn.Sequential(*layers).eval(), torch.randn(8, 63, 4, 4)
    quantized = calibrated(core.quantize(model, "standard", x[:1], weight_bits=bits), x)
    artifact = core.export(quantized, "standard", form=form)
    assert (integer_kernels(artifact.model), artifact.verification.exact) == (2, True)
    assert share_of_float(artifact, model) <= share


def test_convolutions_with_groups_keep_their_weights_beside_quantizers():
    layers = nn.Conv2d(10, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.ConvTranspose2d(12, 4, 2), nn.Conv2d(4, 4, 1)
    x = torch.randn(8, 10, 5, 5)
    quantized = core.quantize(
        nn.Sequential(*layers).eval(), "standard", x[:1], weight_bits=4, group_size=8, fold_batch_norm=False
    )
    assert_close(core.export(calibrated(quantized, x), "standard"), quantized, x)


@pytest.mark.parametrize("options", [{}, {"signed": False}, {"symmetric": False}])
def test_a_scale_for_each_token_runs_on_the_integer_kernel(options):
    weights = Int(8, per_channel=True, pair_limit=128)
    layer = qnn.QuantLinear(300, 16, weight_quant=weights, input_quant=Int(8, dynamic=True, **options)).eval()
    layer.weight.data += 0.03
    x = torch.randn(5, 4, 300) * torch.logspace(-1, 1, 5).view(5, 1, 1)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3] = 0.0, x[0, 1].abs() + 1, -x[0, 2].abs(), x[0, 3].sign()
    artifact = core.export(layer, "standard", x)
    assert integer_kernels(artifact.model) == 1
    assert_close(artifact, layer, x)


def test_dynamic_scales_that_no_kernel_takes_are_spelled_out():
    model = nn.Sequential(
        qnn.QuantConv1d(3, 4, 2, input_quant=Int(6, dynamic=True, symmetric=False)),
        qnn.QuantReLU(Int(5, dynamic=True, group_size=4)),
    ).eval()
    x = torch.randn(5, 3, 8)
    assert_close(core.export(model, "standard", x[:1]), model, x)


def test_a_wrong_dynamic_kernel_fails_verification():
    layer, x = qnn.QuantLinear(64, 8, input_quant=Int(8, dynamic=True)).eval(), torch.randn(5, 64)
    artifact = core.export(layer, "standard", x)
    (top,) = [each for each in artifact.model.graph.initializer if each.name.endswith(".high")]
    top.CopyFrom(onnx.numpy_helper.from_array(np.float32(126), top.name))
    with pytest.raises(core.VerificationError):
        core.verify(layer, artifact, [x])


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_fp8_is_q_dq(name):
    spec, x = Float(name, scale=Fixed(2.0**-6)), torch.randn(6, 2, 6, 6) * 4
    first = qnn.QuantConv2d(2, 3, 3, weight_quant=Float(name, per_channel=True), input_quant=spec)
    model = nn.Sequential(
        first, qnn.QuantReLU(spec), nn.MaxPool2d(2), nn.Flatten(), qnn.QuantLinear(12, 2, weight_quant=spec)
    )
    artifact = core.export(model.eval(), "standard", x[:1])
    types = {onnx.TensorProto.DataType.Name(each.data_type) for each in artifact.model.graph.initializer}
    assert (f"FLOAT8{name.upper()}" in types, operators(artifact.model)["QuantizeLinear"]) == (True, 2)
    assert_close(artifact, model, x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mlp = nn.Embedding(3000, 48), nn.LayerNorm(48), nn.Linear(48, 48)
        self.q, self.k, self.v = (nn.Linear(48, 48) for _ in range(3))

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = (layer(x).unflatten(-1, (2, 24)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, (ids > 0)[:, None, None])
        return nn.functional.gelu(self.mlp(self.norm(x + mixed.transpose(1, 2).flatten(2))))


def test_an_encoder_is_small_and_fused_at_any_length():
    model, ids = Encoder().eval(), torch.randint(3000, (2, 6))
    quantized = core.quantize(model, "standard", ids, dynamic=True, embedding_bits=8)
    artifact = core.export(quantized, "standard", dynamic_axes={"ids": {1: "length"}})
    found = optimized_operators(artifact.model)
    assert (found["BiasGelu"], found["LayerNormalization"], found["FusedMatMul"], found["Erf"]) == (1, 1, 1, 0)
    assert (integer_kernels(artifact.model), found["QuantizeLinear"]) == (4, 3)
    assert share_of_float(artifact, model) < 0.31
    assert_close(artifact, quantized, torch.randint(3000, (3, 50)))


def test_a_narrow_embedding_is_packed():
    layer = qnn.QuantEmbedding(2000, 62, weight_quant=Int(4, group_size=32, symmetric=False))
    artifact = core.export(layer, "standard", torch.randint(2000, (2, 6)))
    assert artifact.verification.exact
    assert share_of_float(artifact, layer) < 0.18


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.GRU, {}, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, {"dynamic": True}),
        (nn.RNN, {"nonlinearity": "relu"}, {"act_bits": None}),
    ],
)
def test_recurrent_layers_take_any_length(kind, shape, options):
    model, x = Lambda(lambda m, x: m.rnn(x), rnn=kind(64, 96, batch_first=True, **shape)).eval(), torch.randn(8, 5, 64)
    quantized = calibrated(core.quantize(model, "standard", x[:1], recurrent=True, **options), x)
    artifact = core.export(quantized, "standard", dynamic_axes={"x": {1: "time"}})
    assert operators(artifact.model)["Scan"] == (4 if shape.get("bidirectional") else 1)
    assert share_of_float(artifact, model) < 0.4
    for length in (1, 60):
        other = torch.randn(3, length, 64)
        found = run_file(artifact.model, other)
        wanted = quantized(other)
        for a, b in zip(found, [wanted[0], *(wanted[1] if kind is nn.LSTM else [wanted[1]])], strict=True):
            assert sqnr(a, b) > 45


def test_a_loop_takes_first_states_and_a_fault_in_it_fails_verification():
    layer = qnn.QuantLSTM(4, 6, proj_size=3, input_quant=Int(8), batch_first=True)
    x, state = torch.randn(2, 5, 4), (torch.randn(1, 2, 3), torch.randn(1, 2, 6))
    with pytest.raises(core.UnsupportedError, match=r"cell_l0\.projection: input_quant: inside the loop"):
        core.export(calibrated(layer, x), "standard", (x, state), dynamic_batch=False)
    layer.cell_l0.projection.input_quant = None
    artifact = core.export(layer, "standard", (x, state), dynamic_batch=False)
    (scale,) = [each for each in artifact.model.graph.initializer if each.name.endswith("hidden.0.quantizer.scale")]
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(1.02), scale.name))
    with pytest.raises(core.VerificationError, match="cell_l0"):
        core.verify(layer, artifact, [{"input": x, "hx": state}])


def test_ties_at_a_dynamic_quantizer_get_a_remedy_that_works():
    model, tokens = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 8)).eval(), torch.randint(1000, (2, 12))
    options = {"weight_bits": 4, "act_bits": None, "group_size": 32}
    with pytest.warns(UserWarning, match="Give that input 8 bits, or remove this quantizer"):
        core.export(core.quantize(model, "standard", tokens, embedding_bits=4, **options), "standard", tokens)
    for remedy in ({"embedding_bits": 8}, {"embedding_bits": 4, "overrides": {"*.input_quant": None}}):
        report = core.check(core.quantize(model, "standard", tokens, **options, **remedy), "standard")
        assert report.ok
        assert not any("noise" in problem.message for problem in report.problems)
