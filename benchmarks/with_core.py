"""This library, with its defaults."""

import time
from pathlib import Path

import torch
from torch import Tensor, nn

import core
from data import BATCH
from measures import Quantized


def quantize(model: nn.Module, images: Tensor, weight_bits: int, path: Path) -> Quantized:
    batches = list(images.split(BATCH))
    start = time.process_time()
    quantized = core.quantize(model, "standard", example=images[:1], weight_bits=weight_bits, act_bits=8)
    core.ptq.optimize(quantized, batches, progress=False)
    quantized.eval()
    optimized = time.process_time()
    artifact = core.export(quantized, "standard", path=path)
    exporting = time.process_time() - optimized
    note = f"Measured on the file, which took {exporting:.1f} more CPU s to export and verify. {artifact.verification}"
    return Quantized(path, optimized - start, note)


class Simulated(nn.Module):
    """The file's logits, which must be the model's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.artifact = model, core.export(model, "dpuv2")

    def forward(self, images: Tensor) -> Tensor:
        logits = self.artifact.run(images)
        torch.testing.assert_close(logits, self.model(images), rtol=0, atol=0)
        return logits


def quantize_for_dpu(model: nn.Module, images: Tensor) -> Quantized:
    start = time.process_time()
    quantized = core.quantize(model, "dpuv2", example=images[:1])
    core.ptq.optimize(quantized, list(images.split(BATCH)), progress=False)
    seconds = time.process_time() - start
    return Quantized(Simulated(quantized.eval()), seconds, "Measured in the simulator, with every logit the model's.")
