"""What a contender hands back, and how close its logits are to the float model's."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from data import BATCH


@dataclass(frozen=True)
class Quantized:
    """`model` is an ONNX file, or a module that simulates quantization. `seconds` is the CPU time to make it."""

    model: Path | nn.Module
    seconds: float
    note: str = ""


@dataclass(frozen=True)
class Scores:
    agreement: float
    accuracy: float
    sqnr: float


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(BATCH)])


def score(logits: Tensor, reference: Tensor, labels: Tensor) -> Scores:
    """The SQNR, in dB, leaves out each image's mean logit, which softmax ignores."""
    signal = _centred(reference)
    noise = _centred(logits) - signal
    classes = logits.argmax(1)
    return Scores(
        agreement=(classes == reference.argmax(1)).double().mean().item(),
        accuracy=(classes == labels).double().mean().item(),
        sqnr=10 * (signal.square().sum() / noise.square().sum()).log10().item(),
    )


def _centred(logits: Tensor) -> Tensor:
    return logits.double() - logits.double().mean(1, keepdim=True)
