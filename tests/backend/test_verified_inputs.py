"""Verification meets what the model will meet: each fault here shows only on inputs unlike the example."""

import pytest
import torch
import torch.nn.functional as F
from runtime import run_file
from torch import nn

import core
from core.backend.onnx import stable
from core.nn import QuantLinear
from core.quant import Fixed, Int


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(50, 4)
        self.fc = QuantLinear(4, 4, input_quant=Int(8, scale=Fixed(1 / 32)))

    def forward(self, x, other):
        return self.function(self, self.fc(x), other)


def written_as(monkeypatch, function, wrong):
    """Stands for an exporter that mistranslates an operator."""
    monkeypatch.setitem(stable._FORMS, function, wrong)


X, ONES = torch.linspace(-1, 1, 24).view(1, 6, 4), torch.ones(1, 6)


@pytest.mark.parametrize("mask", [ONES, ONES.long(), ONES.bool(), ~ONES.bool()], ids=["float", "long", "keep", "pad"])
def test_a_mask_is_varied(mask, monkeypatch):
    model = Then(lambda self, y, mask: y * torch.cumsum(mask.float(), 1)[..., None])
    assert core.export(model, "standard", (X, mask)).verification
    written_as(monkeypatch, torch.cumsum, lambda x, dim: x * torch.arange(1, 7))
    with pytest.raises(core.VerificationError):
        core.export(model, "standard", (X, mask))


def test_indices_cover_the_table(monkeypatch):
    model = Then(lambda self, y, words: y + F.embedding(words, self.table.weight))
    words = torch.tensor([[1, 2, 3, 1, 2, 3]])
    assert core.export(model, "standard", (X, words)).verification
    written_as(monkeypatch, F.embedding, lambda words, table, *_, **__: table[words.clamp(max=30)])
    with pytest.raises(core.VerificationError):
        core.export(model, "standard", (X, words))


@pytest.mark.parametrize("source", ["calibration", "training"])
def test_values_reach_as_far_as_the_data_did(source, monkeypatch):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(torch.asinh(x / 2) * x)

    example, data = torch.randn(1, 4), 50 * torch.randn(64, 4)
    model = core.quantize(Net(4, 4), "standard", example)
    core.calibrate(model, [data], progress=False) if source == "calibration" else model.train()(data)
    assert core.export(model, "standard", example).verification
    written_as(monkeypatch, torch.asinh, lambda x: x.clamp(-10, 10).asinh())
    with pytest.raises(core.VerificationError):
        core.export(model, "standard", example)


FAR = torch.tensor([-1e30, -1e4, -200.0, -90, -20, -1, 0, 1e-3, 20, 90, 200, 1e4]).view(1, 6, 2)
UNSTABLE = {
    "logsigmoid": F.logsigmoid,
    "LogSigmoid": nn.LogSigmoid(),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(1) - 3),
    "logaddexp2": lambda x: x.logaddexp2(x / 2),
    "cross entropy": lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x) / 4, reduction="none"),
    "attention without heads": lambda x: F.scaled_dot_product_attention(*[x.clamp(-2, 2)] * 3),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
}


@pytest.mark.parametrize("name", UNSTABLE)
def test_operators_that_torchs_exporter_lets_overflow(name):
    model = Then(lambda self, y, other: (y, UNSTABLE[name](other)))
    file = core.export(model, "standard", (X, torch.randn(1, 6, 2))).model
    torch.testing.assert_close(run_file(file, X, FAR)[1], UNSTABLE[name](FAR))


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive):
    def attend(self, y, keep):
        seen = keep[:, None, None] & torch.ones(6, 6, dtype=torch.bool).tril()
        mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf) if additive else seen
        return F.scaled_dot_product_attention(*[y[:, None]] * 3, attn_mask=mask)

    file, padded = core.export(model := Then(attend), "standard", (X, ONES.bool())).model, torch.arange(6)[None] > 1
    (found,) = run_file(file, X, padded)
    assert not found[0, 0, :2].any()
    torch.testing.assert_close(found, model(X, padded))


SIZE = 48
BRANCHES = {
    "len": lambda x: len(x) == 64,
    "global": lambda x: len(x) == SIZE,
    "product": lambda x: len(x) == 2 * SIZE,
    "flattened": lambda x: len(x.flatten()) == 1200,
    "int": lambda x: int(x.shape[0]) == 100,
    "set": lambda x: x.size(0) in {24, 96},
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_one_batch_size_fixes_the_batch(name):
    model = Then(lambda self, y, _: y * 2 if BRANCHES[name](y) else y)
    with pytest.warns(UserWarning, match="only the example's batch size"):
        file = core.export(model, "standard", (X, ONES)).model
    assert file.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


def test_a_difference_is_stated_relative_to_the_output():
    model = Then(lambda self, y, _: y.tanh().cumsum(1).sin() * 1e7)
    found = core.export(model, "standard", (X, ONES)).verification
    assert found.max_difference >= 0.5
    assert found.relative_difference == pytest.approx(found.max_difference / 1e7, rel=0.5)
    assert "% of their size" in str(found)
