"""Times training steps, and counts what they save for backward."""

import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import core
import layers
from networks import NETWORKS, Layers

FLOAT, NATIVE, PORTABLE = "Float", "core-quant", "core-quant, portable"
LIBRARIES = {
    FLOAT: layers.of_torch,
    NATIVE: layers.of_core,
    PORTABLE: layers.of_core,
    "torchao": layers.of_torchao,
    "Brevitas": layers.of_brevitas,
}
_TURN_SECONDS = 0.02
_MIN_ROUNDS = 15


@dataclass(frozen=True)
class Cost:
    """`ratio` is the median, over the rounds, of the time over the float network's in the same round."""

    seconds: float
    ratio: float
    saved_bytes: int


class Trainee:
    def __init__(self, library: str, kit: Layers, network: str, device: str) -> None:
        build, shape = NETWORKS[network]
        torch.manual_seed(0)
        self._setting = "0" if library == PORTABLE else "1"
        self.model: nn.Module = build(kit).to(device)
        self.x = torch.randn(shape, device=device, requires_grad=len(shape) == 1)
        self.grad = torch.randn_like(self.model(self.x))
        if library in (NATIVE, PORTABLE):  # ends the warm-up of the scales
            core.calibrate(self.model, [self.x.detach()], progress=False)
        self._leaves = [self.x, *self.model.parameters()]
        self.time(3)

    def time(self, steps: int) -> float:
        """The median of forward and backward, in seconds."""
        os.environ["CORE_JIT"] = self._setting
        times = []
        for _ in range(steps):
            for leaf in self._leaves:
                leaf.grad = None
            start = time.perf_counter()
            self.model(self.x).backward(self.grad)
            if not self.x.is_cpu:
                torch.accelerator.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def saved_bytes(self) -> int:
        """Each block of memory counts once, the weights too."""
        sizes = {}

        def note(x: Tensor) -> Tensor:
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.time(1)
        return sum(sizes.values())


def compare(
    network: str, libraries: Mapping[str, Callable[[], Layers]], seconds: float, device: str = "cpu"
) -> Mapping[str, Cost]:
    """In each round, every library has a turn, in a shuffled order."""
    trainees = {library: Trainee(library, kit(), network, device) for library, kit in libraries.items()}
    steps = max(round(_TURN_SECONDS / trainees[FLOAT].time(3)), 1)
    rounds: list[dict[str, float]] = []
    shuffler, deadline = random.Random(0), time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append(
            {library: trainees[library].time(steps) for library in shuffler.sample(list(libraries), len(libraries))}
        )
    return {
        library: Cost(
            statistics.median(each[library] for each in rounds),
            statistics.median(each[library] / each[FLOAT] for each in rounds),
            trainee.saved_bytes(),
        )
        for library, trainee in trainees.items()
    }
