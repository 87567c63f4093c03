"""This library, with its defaults."""

import time
from pathlib import Path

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
