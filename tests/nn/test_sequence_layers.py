"""Embeddings, attention, recurrent layers and 3-D convolutions, against torch's with rounded weights."""

import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, calibrated, fixed, round_trip, sqnr
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import core
from core import nn as qnn
from core.quant import Int

STEP = 1 / 16
COARSE = fixed(STEP)


def pair(name, *args, **options):
    """The quantized layer, and torch's with its weights rounded. The first has loaded the second's checkpoint."""
    plain, quantized = (
        getattr(nn, name)(*args, **options),
        getattr(qnn, f"Quant{name}")(*args, **options, weight_quant=COARSE),
    )
    for parameter in plain.parameters():
        parameter.data.uniform_(-0.5, 0.5)
    quantized.load_state_dict(plain.state_dict())
    assert list(dict(quantized.named_parameters())) == list(dict(plain.named_parameters()))
    for key, parameter in plain.named_parameters():
        if "weight" in key:
            parameter.data = (parameter.data / STEP).round() * STEP
    return quantized.eval(), plain.eval()


def assert_same(quantized, plain, *args, **kwargs):
    found, wanted = quantized(*args, **kwargs), plain(*args, **kwargs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    gradients = []
    for layer, y in ((quantized, found), (plain, wanted)):
        y = y if isinstance(y, torch.Tensor) else y[0] if isinstance(y[0], torch.Tensor) else y[0].data
        gradients.append(torch.autograd.grad(y.square().sum(), list(layer.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=40)
@given(
    st.sampled_from(["RNN", "GRU", "LSTM"]),
    st.integers(1, 3),
    st.sampled_from(["batch", "one", "packed"]),
    *[st.booleans()] * 5,
)
def test_recurrent_layers_are_torchs(name, depth, form, bias, batch_first, both_ways, has_state, is_varied):
    torch.manual_seed(depth)
    varied = {"RNN": {"nonlinearity": "relu"}, "LSTM": {"proj_size": 3}}.get(name, {}) if is_varied else {}
    quantized, plain = pair(name, 4, 5, depth, bias=bias, batch_first=batch_first, bidirectional=both_ways, **varied)
    x = torch.randn(3, 6, 4) if batch_first else torch.randn(6, 3, 4)
    x = {"batch": x, "one": x[0], "packed": pack_padded_sequence(x, [2, 6, 4], batch_first, enforce_sorted=False)}[form]
    with torch.no_grad():
        state = plain(x)[1] if has_state else None
    assert_same(quantized, plain, x, state)


def test_the_hidden_state_is_rounded_where_it_enters_the_next_step():
    layer, cell, x = (
        qnn.QuantGRU(4, 5, weight_quant=None, input_quant=fixed(0.25)),
        nn.GRUCell(4, 5),
        torch.randn(6, 2, 4),
    )
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.named_parameters()})
    h = torch.zeros(2, 5)
    for step, found in zip(x, layer(x)[0], strict=True):
        rounded_x, rounded_h = (step * 4).round() / 4, (h * 4).round() / 4
        gates = (rounded_x @ cell.weight_ih.T + cell.bias_ih) + (rounded_h @ cell.weight_hh.T + cell.bias_hh)
        h = cell(rounded_x, rounded_h) + gates[:, 5:10].sigmoid() * (h - rounded_h)
        torch.testing.assert_close(found, h)


@given(st.sampled_from([None, "2-D", "3-D", "float"]), *[st.booleans()] * 8)
def test_attention_is_torchs(mask, bias, extra, zero, is_cross, batch_first, is_batched, pads, need_weights):
    torch.manual_seed(0)
    widths = {"kdim": 5, "vdim": 7} if is_cross else {}
    quantized, plain = pair("MultiheadAttention", 6, 2, 0.5, bias, extra, zero, batch_first=batch_first, **widths)
    inputs = [torch.randn(3, tokens, width) for tokens, width in ((4, 6), (5, plain.kdim), (5, plain.vdim))]
    inputs = [x[0] if not is_batched else x if batch_first else x.transpose(0, 1) for x in inputs]
    hidden = torch.rand(6 if is_batched else 2, 4, 5).index_fill(2, torch.tensor(0), 0) > 0.6
    masks = {None: None, "2-D": hidden[0], "3-D": hidden, "float": hidden[0] * -3.0}
    padding = (hidden[:3, 0] if is_batched else hidden[0, 0]) if pads and mask != "float" else None
    assert_same(quantized, plain, *inputs, padding, need_weights, masks[mask], average_attn_weights=extra)


def test_both_products_of_attention_can_be_quantized_and_no_fused_kernel_skips_them():
    block, x = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), torch.randn(4, 5, 8)
    reference = block(x)
    state, block.self_attn = (
        block.self_attn.state_dict(),
        qnn.QuantMultiheadAttention(8, 2, batch_first=True, attention_quant=Int(4)),
    )
    block.self_attn.load_state_dict(state)
    with torch.no_grad():
        assert 15 < sqnr(calibrated(block, x)(x), reference) < 45
    assert sum(each.scale.item() > 0 for each in block.modules() if hasattr(each, "growth")) == 4


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1, "scale_grad_by_freq": True}, {"sparse": True}])
def test_embeddings_are_torchs(options):
    assert_same(*pair("Embedding", 9, 4, **options), torch.tensor([[1, 2, 2], [8, 0, 1]]))


def test_an_embedding_hands_on_its_rows_scales_and_keeps_a_norm():
    options = {"weight_quant": Int(4, group_size=3), "return_quant_tensor": True}
    layer, ids = qnn.QuantEmbedding(9, 4, max_norm=1.0, **options), torch.tensor([[1, 2], [8, 1]])
    assert torch.equal(layer(ids).codes(), layer.quant_weight().codes()[ids])
    assert layer.weight[ids].norm(dim=-1).max() <= 1
    assert qnn.QuantEmbedding.from_pretrained(torch.eye(3))(torch.tensor([1])).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("name", ["Conv3d", "ConvTranspose3d"])
def test_3d_convolutions_are_torchs(name):
    assert_same(*pair(name, 4, 2, (1, 2, 3), stride=2, padding=(0, 1, 1), groups=2), torch.randn(2, 4, 3, 4, 5))


def sequence_model():
    options = {"weight_quant": Int(3, per_channel=True), "input_quant": Int(8), "batch_first": True}
    model = nn.Sequential()
    model.rnn, model.attention = (
        qnn.QuantLSTM(6, 8, bidirectional=True, **options),
        qnn.QuantMultiheadAttention(16, 2, **options),
    )
    return model


def run(model, x):
    y = model.rnn(x)[0]
    return model.attention(y, y, y)[0]


def test_copies_and_checkpoints_have_their_own_weights(tmp_path):
    model, x = sequence_model(), torch.randn(3, 5, 6)
    run(model, x)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state")
    wanted, loaded, assigned = run(model.eval(), x), sequence_model(), sequence_model()
    core.load_checkpoint(loaded, tmp_path / "state")
    assigned.load_state_dict(safetensors.torch.load_file(tmp_path / "state"), assign=True)
    twins = [copy.deepcopy(model), round_trip(model), loaded, assigned]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(run(twin.eval(), x), wanted) for twin in twins)
    assert run(twins[0].bfloat16(), x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("is_packed", [False, True])
def test_gptq_reaches_every_weight_inside(is_packed):
    def forward(m, x):
        lengths = (x[:, :, 0] != 0).sum(1)
        y = m.rnn(pack_padded_sequence(x, lengths, True) if is_packed else x)[0]
        y = y.data.view(5, -1, 16).transpose(0, 1) if is_packed else y
        return m.attention(y, y, y)[0]

    layers = {
        "rnn": nn.GRU(6, 8, bidirectional=True, batch_first=True),
        "attention": nn.MultiheadAttention(16, 2, batch_first=True),
    }
    model, x = Lambda(forward, **layers).eval(), torch.randn(400, 5, 2) @ torch.randn(2, 6)
    quantized = core.quantize_layers(model, weight_quant=Int(3, per_channel=True))
    before = sqnr(quantized(x), model(x))
    core.ptq.optimize(quantized, [x], progress=False)
    assert sqnr(quantized(x), model(x)) > before + 4
    for name, weight in model.named_parameters():
        assert not torch.equal(weight.chunk(3)[-1], quantized.get_parameter(name).chunk(3)[-1]), name


def test_summary_counts_each_step_and_each_weight_once():
    model = Lambda(run, **dict(sequence_model().named_children()))
    found = core.summary(model, torch.randn(3, 5, 6))
    rows = {each.name: each for each in found.layers}
    assert (rows["rnn.cell_l0.hidden"].products, rows["rnn.input_l0"].products) == (5 * 32 * 8, 5 * 32 * 6)
    assert (rows["attention.k_proj"].weight, rows["attention.k_proj"].input) == ("int3 per channel", "int8")
    sizes = [x.numel() * (3 if "weight" in name else 32) for name, x in model.named_parameters() if "quant" not in name]
    assert found.size_bits == sum(sizes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qnn.QuantGRU(4, 5)(torch.ones(2, 3, 5)), r"Pass \(time, batch, 4\)"),
        (lambda: qnn.QuantLSTM(4, 5)(torch.ones(2, 3, 4), torch.ones(1, 3, 5)), r"Pass \(1, 3, 5\) and \(1, 3, 5\)"),
        (lambda: setattr(qnn.QuantRNN(4, 5), "weight_quant", Int(4)), "`input_l0`, `cell_l0.hidden`"),
        (lambda: setattr(qnn.QuantEmbedding(4, 5), "input_quant", Int(4)), "has no `input_quant`"),
        (lambda: qnn.QuantEmbedding(4, 5)(torch.ones(2)), "x.long()"),
        (lambda: qnn.QuantMatMul()(torch.ones(2)), "two tensors"),
        (lambda: qnn.QuantMultiheadAttention(4, 2)(*[torch.ones(2, 4)] * 3, torch.ones(2).long()), "holds integers"),
    ],
)
def test_bad_calls_raise(call, message):
    with pytest.raises(core.ConfigError, match=message):
        call()
