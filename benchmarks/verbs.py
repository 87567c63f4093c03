"""The time and the memory of `quantize` and a verified `export`, beside torch's own ONNX export of the float model.

Run `python benchmarks/verbs.py`. The weights are random, since neither figure depends on them.
"""

import ctypes
import gc
import logging
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

import core
from networks import resnet18, tiny_cnn
from printing import cpu, table

T = TypeVar("T")

ROUNDS = 7
BITS = {"standard": 8, "finn": 4}  # at 8 bits, ResNet-18's sums are too large for FINN
# By name: the float model, the shape of one sample and the target.
CASES = {
    "ResNet-18, standard": (resnet18, (3, 224, 224), "standard"),
    "ResNet-18, finn": (resnet18, (3, 224, 224), "finn"),
    "Convolution, norm, ReLU, pool, linear on 8x8, finn": (tiny_cnn, (1, 8, 8), "finn"),
}


def set_up(case: str) -> tuple[nn.Module, Tensor, str]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    build, shape, target = CASES[case]
    return build().eval(), torch.randn(1, *shape), target


def quantize(model: nn.Module, x: Tensor, target: str) -> nn.Module:
    return core.quantize(model, target, x, weight_bits=BITS[target], act_bits=BITS[target])


def timed(work: Callable[[], T]) -> tuple[T, float]:
    gc.collect()
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def seconds(model: nn.Module, x: Tensor, target: str) -> tuple[float, float, float]:
    """For torch's export, `quantize` and `export`. The calibration between the last two is not counted."""
    _, reference = timed(lambda: torch.onnx.export(model, (x,), dynamo=True, verbose=False))
    quantized, quantizing = timed(lambda: quantize(model, x, target))
    core.calibrate(quantized, [x], progress=False)
    _, exporting = timed(lambda: core.export(quantized, target, x))
    return reference, quantizing, exporting


def time_row(case: str) -> list[str]:
    given = set_up(case)
    rounds = [seconds(*given) for _ in range(1 + ROUNDS)][1:]  # the first loads what they need
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    ratio = statistics.median((quantizing + exporting) / reference for reference, quantizing, exporting in rounds)
    return [case, *(f"{each:.2f}" for each in (*medians, ratio))]


def peak_bytes(work: Callable[[], T]) -> tuple[T, int]:
    """How far the process's resident memory rises while `work` runs. It needs Linux and glibc."""

    def read(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would serve again, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    return work(), read("VmHWM") - before


def memory_row(case: str) -> list[str]:
    model, x, target = set_up(case)
    seconds(tiny_cnn().eval(), torch.randn(1, 1, 8, 8), target)  # loads what they need
    weights = sum(parameter.nbytes for parameter in model.parameters())
    quantized, quantizing = peak_bytes(lambda: quantize(model, x, target))
    core.calibrate(quantized, [x], progress=False)
    _, exporting = peak_bytes(lambda: core.export(quantized, target, x))
    return [case, f"{weights / 1e6:.0f}", f"{quantizing / weights:.1f}", f"{exporting / weights:.1f}"]


def main() -> None:
    print(f"CPU: {cpu()}. One thread, torch {torch.__version__}. Medians of {ROUNDS} rounds.\n")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        header = ["Model and target", "torch.onnx.export (s)", "quantize (s)", "export (s)", "Ours / torch's"]
        print(table(header, fresh.map(time_row, CASES, chunksize=1)), end="\n\n")
        header = ["Model and target", "Weights (MB)", "quantize / weights", "export / weights"]
        print(table(header, fresh.map(memory_row, [case for case in CASES if "ResNet" in case], chunksize=1)))


if __name__ == "__main__":
    main()
