"""Results as Markdown."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from data import Data
from measures import Scores
from onnx_files import ROUNDS, Profile

FLOAT = "Float"
OURS, BREVITAS, ONNX_RUNTIME = "core-quant", "Brevitas", "ONNX Runtime"
OURS_DPU = "core-quant, dpuv2"
PACKAGES = ("core-quant", "brevitas", "onnxruntime", "onnx", "torch", "timm")


@dataclass(frozen=True)
class Contender:
    tool: str
    weight_bits: int

    def __str__(self) -> str:
        return f"{self.tool} W{self.weight_bits}A8"


@dataclass(frozen=True)
class Result:
    scores: Scores
    seconds: float


def setting(model: str, data: Data, threads: int) -> str:
    versions = ", ".join(f"{package} {_version(package)}" for package in PACKAGES)
    return (
        f"- Model: {model}, calibrated on {len(data.calibration)} images and measured on {len(data.images)} others.\n"
        f"- CPU: {_cpu()}. Threads: {threads}.\n"
        f"- Python {platform.python_version()}, {versions}."
    )


def line(contender: Contender, result: Result, note: str) -> str:
    scores = result.scores
    return (
        f"- {contender}: {scores.agreement:.1%} agreement, {scores.accuracy:.1%} accuracy, {scores.sqnr:.1f} dB, "
        f"{result.seconds:.1f} CPU s. {note}"
    )


def quality_table(float_accuracy: float, results: Mapping[Contender, Result]) -> str:
    """Each time is also divided by that of every peer that ran at the same width."""
    peers = [tool for tool in (ONNX_RUNTIME, BREVITAS) if any(contender.tool == tool for contender in results)]
    header = ["Model", "Top-1 agreement", "Top-1 accuracy", "SQNR (dB)", "CPU s", *(f"Time / {peer}" for peer in peers)]
    rows = [[FLOAT, "", f"{float_accuracy:.1%}", "", "", *("" for _ in peers)]]
    for contender, result in results.items():
        scores = result.scores
        rivals = [results.get(Contender(peer, contender.weight_bits)) for peer in peers]
        figures = [f"{scores.agreement:.1%}", f"{scores.accuracy:.1%}", f"{scores.sqnr:.1f}", f"{result.seconds:.1f}"]
        ratios = [f"{result.seconds / rival.seconds:.2f}" if rival else "" for rival in rivals]
        rows.append([str(contender), *figures, *ratios])
    return _table(header, rows)


def file_table(profiles: Mapping[str, Profile]) -> str:
    base = profiles[FLOAT]
    header = ["File", "MB", "Size / float", "Integer convolutions", "Latency (ms)", "Latency / float"]
    rows = [
        [
            name,
            f"{profile.size / 1e6:.1f}",
            f"{profile.size / base.size:.1%}",
            f"{profile.integer_convolutions} of {profile.convolutions}",
            f"{profile.latency * 1e3:.1f}",
            f"{profile.latency / base.latency:.2f}",
        ]
        for name, profile in profiles.items()
    ]
    return f"{_table(header, rows)}\n\nLatency is at batch 1: the median of {ROUNDS} interleaved runs."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    """On x86 Linux, with the instructions that decide how fast the integer kernels are and whether they saturate."""
    source = Path("/proc/cpuinfo")
    lines = source.read_text().splitlines() if source.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (text.partition(":") for text in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "flags" not in fields:
        return name
    features = (label if label.lower() in fields["flags"] else f"no {label}" for label in ("AVX2", "VNNI"))
    return f"{name} ({', '.join(features)})"
