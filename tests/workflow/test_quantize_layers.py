import copy

import pytest
import safetensors.torch
import torch
from models import Lambda, calibrated, round_trip, snapshot, sqnr
from torch import nn
from zoo import gpt2

import core
from core.nn import QuantConv1d, QuantLinear
from core.quant import Int


def quantized_paths(model):
    return [path for path, layer in model.named_modules() if hasattr(layer, "weight_quant")]


def test_gpt2_computes_with_its_rounded_weights_and_still_generates():
    model, ids = gpt2(), torch.randint(1, 50, (2, 5))
    before = snapshot(model)
    result = core.quantize_layers(model, weight_quant=Int(3, per_channel=True), exclude="lm_head")
    assert snapshot(model) == before
    assert len(quantized_paths(result)) == 8
    rounded = copy.deepcopy(model)
    for path in quantized_paths(result):
        weight = rounded.get_submodule(path).weight.data  # (inputs, outputs)
        step = weight.abs().amax(0) / 3
        weight.copy_((weight / step).round() * step)
    torch.testing.assert_close(result(ids).logits, rounded(ids).logits)
    options = {"max_new_tokens": 8, "do_sample": False, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    assert torch.equal(result.generate(ids, **options), rounded.generate(ids, **options))
    assert not torch.equal(result.generate(ids, **options), model.generate(ids, **options))


def test_gpt2_keeps_its_ties_and_its_checkpoints(tmp_path):
    model, other, ids = gpt2(), gpt2(), torch.randint(1, 50, (2, 5))
    result = core.quantize_layers(other, weight_quant=Int(12), input_quant=Int(12))
    result.load_state_dict(model.state_dict(), strict=True)
    assert result.lm_head.weight is result.transformer.wte.weight
    assert sqnr(round_trip(calibrated(result, ids))(ids).logits, model(ids).logits) > 40
    safetensors.torch.save_model(result, tmp_path / "model.safetensors")
    safetensors.torch.load_model(other, tmp_path / "model.safetensors", strict=False)
    assert torch.equal(other(ids).logits, model(ids).logits)


def test_gpt2_is_optimized_on_batches_of_several_lengths():
    model, batches = gpt2(), [{"input_ids": torch.randint(1, 50, (16, length))} for length in (9, 12, 12)]
    result, ids = (
        core.quantize_layers(model, weight_quant=Int(3, per_channel=True), exclude="lm_head"),
        batches[0]["input_ids"],
    )
    before = sqnr(result(ids).logits, model(ids).logits)
    core.ptq.optimize(result, batches, progress=False)
    assert sqnr(result(ids).logits, model(ids).logits) > before + 2
    assert torch.equal(result.lm_head.weight, model.lm_head.weight)


def network():
    block = lambda: nn.Sequential(nn.Linear(4, 4), nn.Conv1d(3, 3, 1))  # noqa: E731
    return Lambda(lambda m, x: m.head(m.b(m.a(x)) if x.sum() > 0 else x), a=block(), b=block(), head=nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({}, ["a.0", "a.1", "b.0", "b.1", "head"]),
        ({"include": "a"}, ["a.0", "a.1"]),
        ({"include": ["*.0", "head"], "exclude": ["b"]}, ["a.0", "head"]),
    ],
)
def test_layers_are_chosen_by_glob(options, paths):
    assert quantized_paths(core.quantize_layers(network(), weight_quant=Int(4), **options)) == paths


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "haed"}, "'haed' in `exclude` matches no.*\n.*head"),
        ({"include": nn.Linear}, "a list of globs"),
        ({"exclude": "*"}, "no layer is left"),
        ({"input_quant": 8}, "^a.0.input_quant: "),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(core.ConfigError, match=message):
        core.quantize_layers(network(), weight_quant=Int(4), **options)


def test_hooks_modes_and_shared_layers_are_kept():
    model, x = network(), torch.rand(2, 3, 4)
    model.b = model.a
    model.head.eval().register_forward_hook(lambda layer, args, y: y + 5)
    result = core.quantize_layers(model, weight_quant=Int(12))
    assert (type(result.a[1]), result.b[1], result.head.training) == (QuantConv1d, result.a[1], False)
    assert sqnr(result(x), model(x)) > 60
    assert type(core.quantize_layers(model.head, weight_quant=Int(4))) is QuantLinear


def test_layers_that_compute_otherwise_are_named_and_no_fast_path_skips_a_quantizer():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), Doubled(4, 4))
    with pytest.warns(UserWarning, match="Sequential: 1 stay in float"):
        result = core.quantize_layers(model, weight_quant=Int(2))
    x = torch.randn(2, 3, 4)
    with torch.no_grad():
        torch.testing.assert_close(result.eval()(x), result.train()(x))
