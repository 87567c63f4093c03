"""What the library costs outside a training step: its import, and its verbs on shallow and deep networks."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import core
from core.nn import QuantConv2d, QuantIdentity, QuantReLU
from core.quant import Int

DEPTHS = (20, 200)
_IMPORTS = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import core
print((perf_counter() - middle) / (middle - start))
"""


def import_share(runs: int = 9) -> float:
    """The median time that `import core` adds, over that of `import torch` in the same process."""
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-P", "-c", _IMPORTS])) for _ in range(runs)
    )


def deep(convolutions: int) -> nn.Module:
    """Each convolution has a batch norm and a quantized ReLU."""
    torch.manual_seed(0)
    spec, model = Int(4, power_of_two=True), nn.Sequential(QuantIdentity(Int(8, power_of_two=True)))
    for _ in range(convolutions):
        model.extend(
            [QuantConv2d(4, 4, 3, padding=1, bias=False, weight_quant=spec), nn.BatchNorm2d(4), QuantReLU(spec)]
        )
    return model


def verb_seconds() -> dict[str, list[float]]:
    """For each of `DEPTHS`."""
    x = torch.randn(2, 4, 6, 6)
    verbs: dict[str, Callable[[nn.Module], object]] = {
        "trace": lambda model: core.graph.trace(model, x),
        "check": lambda model: core.check(model, "standard", x),
        "export": lambda model: core.export(model, "standard", x),
    }
    times: dict[str, list[float]] = {name: [] for name in verbs}
    for depth in (2, *DEPTHS):  # the first loads what they need
        model = deep(depth)
        for _ in range(30):
            model(torch.randn(16, 4, 6, 6))
        for name, verb in verbs.items():
            start = time.perf_counter()
            verb(model.eval())
            times[name].append(time.perf_counter() - start)
    return {name: each[1:] for name, each in times.items()}
