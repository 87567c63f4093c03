"""Results as Markdown."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from data import Data
from measures import Scores
from onnx_files import ROUNDS, Profile
from printing import cpu, table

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
        f"- CPU: {cpu()}. Threads: {threads}.\n"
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
    return table(header, rows)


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
    return f"{table(header, rows)}\n\nLatency is at batch 1: the median of {ROUNDS} interleaved runs."


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
