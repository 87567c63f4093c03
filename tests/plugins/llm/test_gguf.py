"""GGUF files, read back by the gguf package and run by llama.cpp. Without llama.cpp, `verify` says what ran instead."""

import os
import shutil

import gguf
import pytest
import torch
import transformers
from language_models import FAMILIES, TEMPLATE, language_model, tokenizer, tokens
from models import round_trip, sqnr

import core
from core.quant import MX, Int
from core_plugin_llm import MXFP4, Q4_0, Q4_1, Q5_0, Q8_0
from core_plugin_llm.gguf_files import architecture

HAS_LLAMA_CPP = bool(os.environ.get("NEEDS_LLAMA_CPP") or shutil.which("llama-perplexity"))
needs_llama_cpp = pytest.mark.skipif(not HAS_LLAMA_CPP, reason="`make test-tools` runs it, with llama.cpp")
MIXED = {"*q_proj*": Q4_1, "*k_proj*": Q5_0, "*v_proj*": Q8_0, "*o_proj*": MXFP4, "*up_proj*": Q4_0}


def exported(model, family="llama", **options):
    artifact = core.export(model, "gguf", tokenizer=tokenizer(family), **options)
    assert artifact.verification.executor.startswith("llama.cpp" if HAS_LLAMA_CPP else "transformers")
    return artifact


def kinds(path):
    return {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}


def weights(overrides):
    return {f"{glob}weight_quant": spec for glob, spec in overrides.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_in_its_consumer(family, tmp_path):
    original, x = language_model(family), tokens(2)
    model = core.quantize(original, "gguf", weight_bits=4)
    assert type(model) is type(original)
    with core.unquantized(model):
        torch.testing.assert_close(model(x).logits, original(x).logits, atol=1e-4, rtol=0)
    artifact = exported(model, family, path=tmp_path / "model.gguf")
    assert artifact.verification.relative_difference < 0.05
    assert sqnr(artifact.run(x).logits, model(x).logits) > 80
    found = kinds(tmp_path / "model.gguf")
    assert (found["token_embd.weight"], found["blk.1.ffn_down.weight"]) == ("Q8_0", "Q4_0")
    assert ("output.weight" in found) != (family in ("qwen2", "gpt2"))
    assert gguf.GGUFReader(tmp_path / "model.gguf").get_field("tokenizer.chat_template").contents() == TEMPLATE


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}},
        {
            "rope_parameters": {"rope_type": "llama3", "factor": 8.0, "rope_theta": 100.0}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
        },
    ],
)
def test_llamas_settings(settings):
    assert exported(core.quantize(language_model("llama", **settings), "gguf")).verification.relative_difference < 0.05


def test_every_format_stays_exact_through_optimizing_and_training():
    original, x, new = language_model("llama"), tokens(32), tokens(8)
    model = core.quantize(original, "gguf", weight_bits=4, overrides=weights(MIXED))
    before = sqnr(model(new).logits, original(new).logits)
    core.ptq.optimize(model, [{"input_ids": x}], effort="high", time_budget=6, progress=False)
    assert sqnr(model(new).logits, original(new).logits) > before + 0.3
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-3)
    model(x, labels=x).loss.backward()
    optimizer.step()
    artifact = exported(model.eval())
    assert set(kinds(artifact.model).values()) == {"F32", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "MXFP4"}
    assert core.verify(model, artifact, [{"input_ids": new}]).samples == 8
    again = core.quantize(original, "gguf", weight_bits=4, overrides=weights(MIXED))
    again.load_state_dict(model.state_dict())
    assert all(torch.equal(each(new).logits, model(new).logits) for each in (again, round_trip(model)))
    model.model.layers[1].mlp.up_proj.weight.data.neg_()
    with pytest.raises(core.VerificationError, match=r"layers\.1\.mlp\.up_proj"):
        core.verify(model, artifact, [{"input_ids": new}])


def test_plain_specs_stand_for_the_formats_and_beat_the_packages_own_rounding():
    plain = {"*q_proj*": Int(4, symmetric=False), "*k_proj*": Int(5, group_size=32), "*o_proj*": MX("e2m1")}
    model = core.quantize(language_model("llama"), "gguf", weight_bits=4, overrides=weights(plain))
    found = kinds(exported(model).model)
    assert [found[f"blk.0.attn_{name}.weight"] for name in ("q", "k", "output")] == ["Q4_1", "Q5_0", "MXFP4"]
    layer, kind = model.model.layers[0].mlp.up_proj, gguf.GGMLQuantizationType.Q4_0
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind))
    assert sqnr(layer.quant_weight().value, layer.weight) > sqnr(theirs, layer.weight) + 0.3


def test_allocated_widths_fill_a_budget_that_is_the_files_size():
    original = language_model("qwen2")
    model = core.quantize(original, "gguf", weight_bits=4)
    budget = core.summary(model).size_bits * 1.15
    overrides = core.ptq.allocate_bits(model, [tokens(2)], choices=[4, 5, 8], max_size_bits=budget, progress=False)
    tensors = gguf.GGUFReader(exported(model, "qwen2").model).tensors
    assert 0.97 * budget < 8 * sum(x.n_bytes for x in tensors) == core.summary(model).size_bits <= budget
    core.quantize(original, "gguf", overrides=overrides).load_state_dict(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoints(dtype):
    original = language_model("qwen3").to(dtype)
    assert exported(core.quantize(original, "gguf", weight_bits=5), "qwen3").verification.relative_difference < 0.05
    assert original.dtype == dtype


def test_a_width_that_blocks_do_not_divide_stays_wide():
    with pytest.warns(UserWarning, match="do not divide its 80 inputs.*2 layers in all"):
        model = core.quantize(language_model("llama", intermediate_size=80), "gguf", weight_bits=4)
    assert kinds(exported(model).model)["blk.0.ffn_down.weight"] == "F32"


def test_without_a_tokenizer_it_warns_and_says_what_ran():
    with pytest.warns(UserWarning, match="no tokenizer"):
        artifact = core.export(core.quantize(language_model("gpt2"), "gguf"), "gguf")
    assert "since the file has no tokenizer" in str(artifact.verification)


@needs_llama_cpp
def test_llama_cpp_shows_a_fault_that_reading_back_would_not(monkeypatch):
    monkeypatch.setattr(architecture, "row_order", lambda *_: slice(None))
    with pytest.raises(core.VerificationError, match=r"its logits in llama\.cpp"):
        exported(core.quantize(language_model("llama"), "gguf"))


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (lambda: language_model("gemma"), {}, "GemmaForCausalLM: this target does not know"),
        (lambda: language_model("llama").model, {}, "LlamaModel: this target does not know"),
        (lambda: language_model("llama", hidden_act="gelu"), {}, "`hidden_act` is 'gelu'"),
        (lambda: language_model("llama"), {"weight_bits": 3}, "no format of GGUF"),
        (lambda: language_model("llama"), {"group_size": 16}, "no format of GGUF"),
        (lambda: language_model("llama"), {"overrides": {"lm_head.input_quant": Int(8)}}, "weights alone"),
        (lambda: language_model("llama"), {"dynamic": True}, "Leave out `dynamic`"),
    ],
)
def test_refusals(build, options, words):
    with pytest.raises(core.CoreError, match=words):
        core.quantize(build(), "gguf", **options)


def test_a_tokenizer_of_another_kind_is_refused():
    other = transformers.BertTokenizer({"[UNK]": 0, "a": 1})
    assert "WordPiece" in str(
        core.check(core.quantize(language_model("llama"), "gguf"), "gguf", tokenizer=other).problems
    )
