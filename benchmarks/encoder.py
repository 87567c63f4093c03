"""all-MiniLM-L6-v2 with dynamic scales and with 4-bit weights, beside ONNX Runtime's own quantizers."""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import InferenceSession
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn

import core
from onnx_files import session_options
from printing import cpu, table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SHAPES = ((1, 16), (1, 128), (8, 64), (1, 384))  # those that are timed
AXES = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "length"}}
Feed = dict[str, np.ndarray]


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def write_files(folder: Path, example: dict[str, Tensor]) -> dict[str, Path]:
    model, paths = Encoder().eval(), {}

    def path(name: str) -> Path:
        return paths.setdefault(name, folder / f"{len(paths)}.onnx")

    def ours(name: str, **options: object) -> None:
        quantized = core.quantize(model, "standard", example, **options)
        core.export(quantized, "standard", example, path=path(name), dynamic_axes=AXES)

    options = {"dynamic_shapes": AXES, "external_data": False, "verbose": False}
    torch.onnx.export(model, (), path("Float"), kwargs=example, **options)
    stripped = onnx.load(paths["Float"])
    del stripped.graph.value_info[:]  # the quantizer's shape inference disagrees with the exporter's
    onnx.save(stripped, paths["Float"])
    for name, kind in (("int8", QuantType.QInt8), ("uint8", QuantType.QUInt8)):
        quantize_dynamic(paths["Float"], path(f"quantize_dynamic, {name}"), per_channel=True, weight_type=kind)
    ours("core-quant, dynamic", dynamic=True, embedding_bits=8)
    for level in (0, 4):
        settings = {"block_size": 32, "accuracy_level": level, "op_types_to_quantize": ("MatMul", "Gather")}
        quantizer = MatMulNBitsQuantizer(onnx.load(paths["Float"]), **settings)
        quantizer.process()
        onnx.save(quantizer.model.model, path(f"MatMulNBitsQuantizer, level {level}"))
    ours("core-quant, 4 bits", weight_bits=4, group_size=32, act_bits=None, embedding_bits=4)
    return paths


def embeddings(session: InferenceSession, feeds: list[Feed]) -> np.ndarray:
    """Each sentence's mean token, at length 1."""
    means = np.concatenate([(session.run(None, each)[0] * each["attention_mask"][..., None]).sum(1) for each in feeds])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def latencies(sessions: dict[str, InferenceSession], shape: tuple[int, int], seconds: float) -> dict[str, float]:
    """Median milliseconds, with the files taking turns."""
    feed = {"input_ids": np.random.default_rng(0).integers(1000, 20000, shape), "attention_mask": np.ones(shape, int)}
    times, deadline = {name: [] for name in sessions}, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feed)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with wikitext.txt")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=15, help="for each timed shape (default: 15)")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    options = {"padding": True, "truncation": True, "return_token_type_ids": False}
    lines = [line for line in (args.data / "wikitext.txt").read_text(encoding="utf-8").splitlines() if len(line) > 30]
    feeds = [dict(tokenizer(lines[-128:][at::32], return_tensors="np", **options)) for at in range(32)]
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(Path(folder), dict(tokenizer(lines[:2], max_length=24, return_tensors="pt", **options)))
        sizes, settings = {name: path.stat().st_size for name, path in paths.items()}, session_options()
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        sessions = {name: InferenceSession(path, settings) for name, path in paths.items()}
    found = {name: embeddings(session, feeds) for name, session in sessions.items()}
    timed = [latencies(sessions, shape, args.seconds) for shape in SHAPES]
    rows = [
        [
            name,
            f"{size / 1e6:.1f}",
            f"{size / sizes['Float']:.1%}",
            f"{np.mean(1 - (found[name] * found['Float']).sum(1)):.5f}",
        ]
        + [f"{each[name]:.1f}" for each in timed]
        for name, size in sizes.items()
    ]
    print(f"{cpu()}, {args.threads} thread(s).\n")
    print(table(["File", "MB", "Of float", "1 - cosine", *(f"{a}x{b} (ms)" for a, b in SHAPES)], rows))


if __name__ == "__main__":
    main()
