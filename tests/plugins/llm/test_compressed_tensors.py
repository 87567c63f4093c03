"""Folders, loaded by transformers as a user would."""

import json

import pytest
import torch
import transformers
from language_models import FAMILIES, language_model, tokenizer, tokens

import core
from core.quant import Float, Int

TARGET = "compressed_tensors"


def assert_served(model, folder):
    x, served = tokens(2, 8), transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = {"attention_mask": torch.ones_like(x), "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(served.generate(x, **options), model.generate(x, **options))
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_the_models_tokens(family, tmp_path):
    model = core.quantize(language_model(family).bfloat16(), TARGET, weight_bits=4, group_size=32)
    core.export(model, TARGET, path=tmp_path / "out", tokenizer=tokenizer(family))
    (group,) = assert_served(model, tmp_path / "out")["config_groups"].values()
    assert (group["weights"]["num_bits"], group["weights"]["group_size"]) == (4, 32)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a ferry") == tokenizer(family)("a ferry")


def test_schemes_mix_and_survive_optimizing(tmp_path):
    specs = {"q": Int(4, symmetric=False), "k": Int(8), "v": Float("e4m3fn", per_channel=True), "o": None}
    specs |= {"up": Int(8, per_channel=True, symmetric=False), "gate": Float("e4m3fn")}
    overrides = {f"*.{name}_proj.weight_quant": spec for name, spec in specs.items()}
    model = core.quantize(language_model("llama"), TARGET, weight_bits=4, overrides=overrides)
    core.ptq.optimize(model, [tokens(32)], progress=False)
    core.export(model, TARGET, path=tmp_path)
    assert len(assert_served(model, tmp_path)["config_groups"]) == 5


def test_a_width_that_groups_do_not_divide_gets_eight_bits(tmp_path):
    with pytest.warns(UserWarning, match="groups of 64 do not divide its 96 inputs"):
        model = core.quantize(language_model("llama"), TARGET, weight_bits=4, group_size=64)
    core.export(model, TARGET, path=tmp_path)
    assert {x["weights"]["num_bits"] for x in assert_served(model, tmp_path)["config_groups"].values()} == {4, 8}


def test_it_replaces_an_earlier_export_and_no_other_folder(tmp_path):
    original = language_model("llama")
    original.save_pretrained(tmp_path / "float")
    before, model = (tmp_path / "float/model.safetensors").read_bytes(), core.quantize(original, TARGET)
    with pytest.raises(core.CoreError, match="no earlier export"):
        core.export(model, TARGET, path=tmp_path / "float")
    assert (tmp_path / "float/model.safetensors").read_bytes() == before
    core.export(model, TARGET, path=tmp_path / "out", tokenizer=tokenizer("llama"), verify=False)
    (tmp_path / "out/notes.txt").write_text("mine")
    core.export(model, TARGET, path=tmp_path / "out", verify=False)
    assert {x.name for x in (tmp_path / "out").glob("[nt]*")} == {"notes.txt"}


def test_other_widths_are_refused():
    with pytest.raises(core.UnsupportedError, match="no scheme of compressed-tensors holds its int3"):
        core.quantize(language_model("llama"), TARGET, weight_bits=3)
