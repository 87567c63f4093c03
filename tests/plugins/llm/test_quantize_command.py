"""`core-quant quantize`."""

import json

import pytest
import safetensors.torch
from language_models import language_model, text, tokenizer

from core.cli import main


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_model("llama").bfloat16().save_pretrained("my model")
    tokenizer("llama").save_pretrained("my model")
    (tmp_path / "text.txt").write_text(text())

    def run(*more, model="my model", target="gguf"):
        options = "--text", "text.txt", "--output", "out", "--length", "32", "--samples", "8"
        code = main(["quantize", model, "--target", target, *options, *more])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("target", ["gguf", "compressed_tensors"])
def test_it_ends_with_the_size_and_the_perplexity(run, target):
    code, out, err = run(target=target)
    assert code == 0
    assert "GPTQ" in err
    assert out.splitlines()[-2].startswith("Wrote out: 0.")
    assert out.splitlines()[-1].startswith("Perplexity on held-out text")


def test_a_text_from_windows_gives_the_same_file_within_a_budget(run, tmp_path):
    found = json.loads(run("--json", "--max-megabytes", "0.1")[1])
    assert found["quantized"]["perplexity"] == pytest.approx(found["float"]["perplexity"], rel=0.1)
    first = (tmp_path / "out").read_bytes()
    (tmp_path / "text.txt").write_text(text(), encoding="utf-8-sig", newline="\r\n")
    run("--max-megabytes", "0.1")
    assert (tmp_path / "out").read_bytes() == first


@pytest.mark.parametrize(
    ("content", "words"),
    [(text().encode("utf-16"), "not text in UTF-8"), (b"a few words", "0 samples"), (b"", "0 tokens")],
)
def test_bad_texts(run, tmp_path, content, words):
    (tmp_path / "text.txt").write_bytes(content)
    code, _, err = run()
    assert (code, words in err, (tmp_path / "out").exists()) == (2, True, False)


def test_another_architecture_is_refused_before_its_weights_are_read(run):
    config = language_model("gemma").config
    config.architectures = ["GemmaForCausalLM"]
    config.save_pretrained("gemma")
    code, _, err = run(model="gemma")
    assert (code, "GemmaForCausalLM" in err) == (1, True)
    assert "cannot be loaded" in run(model="./missing")[2]
    assert "Choose one of compressed_tensors, gguf" in run(target="standard")[2]


def test_the_models_own_files_are_safe_and_must_be_whole(run, tmp_path):
    weights = tmp_path / "my model/model.safetensors"
    assert "would replace one of the inputs" in run("--output", str(weights))[2]
    tensors = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file({name: x for name, x in tensors.items() if "lm_head" not in name}, weights)
    assert "lacks `lm_head.weight`" in run()[2]
    weights.write_bytes(weights.read_bytes()[:1000])
    assert "its weights cannot be loaded" in run()[2]
