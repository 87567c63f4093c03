"""SmolLM2-135M-Instruct as GGUF beside llama-quantize's file, and as compressed-tensors beside llmcompressor's GPTQ.

Each file's weights are read back into transformers for the divergence. llama.cpp must be on the path.
"""

import argparse
import inspect
import json
import re
import subprocess
import time
from pathlib import Path

import gguf
import torch
import transformers
from core_plugin_llm import Q8_0
from torch import Tensor, nn

import core
from printing import cpu, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, MEASURED, LENGTH, GROUP_SIZE = 32, 8, 512, 64
RUNS = ("gguf-high", "gguf-normal", "llama-quantize", "compressed_tensors-normal", "llmcompressor")
QUESTION = "What is the capital of France?"


def load(source: object = MODEL) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def ours(model: nn.Module, tokenizer: object, tokens: Tensor, run: str, path: Path) -> str:
    """Returns the CPU time, and the memory that the work adds as a multiple of the model's."""
    target, effort = run.split("-")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, before = time.process_time(), resident("VmRSS")
    quantized = core.quantize(model, target, weight_bits=4, group_size=None if target == "gguf" else GROUP_SIZE)
    print(core.ptq.optimize(quantized, [{"input_ids": x} for x in tokens.split(1)], effort=effort), flush=True)
    print(core.export(quantized, target, path=path, tokenizer=tokenizer).verification, flush=True)
    added = (resident("VmHWM") - before) / sum(x.nbytes for x in model.parameters())
    cost = f"{time.process_time() - start:.0f} s, {added:.1f} times"
    if target != "gguf":
        turn = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        answers = [each.generate(**prompt, max_new_tokens=24, do_sample=False) for each in (quantized, load(path))]
        print(f"The folder generates the model's tokens: {torch.equal(*answers)}")
    return cost


def llama_cpp(program: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True, text=True)
    return done.stdout + (done.stderr if program == "perplexity" else "")


def llama_quantize(model: nn.Module, tokenizer: object, tokens: Tensor, path: Path) -> None:
    """From a file with the float weights, and the embedding as Q8_0."""
    source, text, matrix = (path.with_suffix(suffix) for suffix in (".float", ".txt", ".imatrix.gguf"))
    tables = core.quantize_layers(model, weight_quant=Q8_0, include=["*embed_tokens", "lm_head"])
    core.export(tables, "gguf", path=source, tokenizer=tokenizer, verify=False)
    text.write_text(tokenizer.decode(tokens.flatten()), encoding="utf-8")
    llama_cpp("imatrix", "-m", source, "-f", text, "-o", matrix, "-c", LENGTH, "-t", 1, "--no-ppl")
    llama_cpp("quantize", "--imatrix", matrix, "--token-embedding-type", "q8_0", source, path, "Q4_0", 1)


def read_gguf(path: Path) -> nn.Module:
    model, tensors = load(), {x.name: x for x in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        found = tensors[names.get_name(name, (".weight",))]
        x = torch.tensor(gguf.dequantize(found.data, found.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            x = x.view(-1, model.config.head_dim // 2, 2, x.shape[1]).transpose(1, 2).reshape(x.shape)
        parameter.data = x
    return model


def in_llama_cpp(path: Path, text: Path) -> list[str]:
    """The perplexity, and the tokens that it generates in a second."""
    said = llama_cpp("perplexity", "-m", path, "-f", text, "-c", LENGTH, "-t", 1)
    (speed,) = json.loads(llama_cpp("bench", "-m", path, "-p", 0, "-n", 64, "-t", 1, "-o", "json"))
    chat = "--jinja", "--conversation", "--single-turn", "--temp", 0, "-n", 24
    print(llama_cpp("completion", "-m", path, "-p", QUESTION, "-t", 1, *chat).strip(), flush=True)
    return [re.search(r"PPL = ([\d.]+)", said)[1][:5], f"{max(speed['samples_ts']):.0f}"]


def divergence(model: nn.Module, candidate: nn.Module, tokens: Tensor) -> str:
    pairs = ([each(x).logits.log_softmax(-1) for each in (model, candidate)] for x in tokens.split(1))
    return f"{sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(tokens):.3f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, required=True, help="WikiText-2: its start calibrates, and its end measures"
    )
    parser.add_argument("--output", type=Path, required=True, help="a folder for the files")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, help="memory is right for the first alone")
    parser.add_argument("--peer-python", help="one that has llmcompressor")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.output.mkdir(exist_ok=True)
    model, tokenizer, rows = load(), transformers.AutoTokenizer.from_pretrained(MODEL), []
    texts = args.text.read_text(encoding="utf-8"), inspect.getsource(argparse)
    prose, code = (torch.tensor(tokenizer(text, verbose=False).input_ids) for text in texts)
    tokens = prose[: SAMPLES * LENGTH].view(-1, LENGTH)
    others = [x[-MEASURED * LENGTH :].view(-1, LENGTH) for x in (prose, code)]
    (args.output / "measured.txt").write_text(tokenizer.decode(others[0].flatten()), encoding="utf-8")
    for run in args.only:
        path, cost = args.output / run, ""
        if run == "llama-quantize":
            llama_quantize(model, tokenizer, tokens, path)
        elif run == "llmcompressor":
            torch.save(tokens.clone(), saved := args.output / "tokens.pt")
            script = Path(__file__).with_name("with_llmcompressor.py")
            subprocess.run([args.peer_python, script, MODEL, saved, str(GROUP_SIZE), path], check=True)
        else:
            cost = ours(model, tokenizer, tokens, run, path)
        file, candidate = (path / "model.safetensors", load(path)) if path.is_dir() else (path, read_gguf(path))
        served = ["", ""] if path.is_dir() else in_llama_cpp(path, args.output / "measured.txt")
        rows.append(
            [run, f"{file.stat().st_size / 1e6:.1f}", *(divergence(model, candidate, x) for x in others), *served, cost]
        )
        print(*rows[-1], sep=" | ", flush=True)
    header = [
        "File",
        "MB",
        "KL on WikiText",
        "On Python code",
        "Perplexity",
        "Tokens a second",
        "CPU time, added memory",
    ]
    print(f"\n{cpu()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
