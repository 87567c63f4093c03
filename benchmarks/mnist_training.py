"""MNIST, and one way to train on it that every contender shares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH = 100
_HELD_OUT = 10_000


@dataclass(frozen=True)
class Digits:
    """Images are (count, 28, 28), from 0 to 1."""

    images: Tensor
    labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load(folder: Path, validates: bool = False) -> Digits:
    """With `validates`, the end of the training set stands in for the test set, for choosing settings."""
    with np.load(folder / "mnist.npz") as file:
        x, y, test_x, test_y = (torch.from_numpy(file[key]) for key in ("x_train", "y_train", "x_test", "y_test"))
    if validates:
        x, y, test_x, test_y = x[:-_HELD_OUT], y[:-_HELD_OUT], x[-_HELD_OUT:], y[-_HELD_OUT:]
    return Digits(x / 255, y.long(), test_x / 255, test_y.long())


def train(model: nn.Module, data: Digits, epochs: int, seed: int, rate: float = 3e-3) -> nn.Module:
    """Adam with a cosine schedule. The model comes back in eval mode."""
    optimizer, order = torch.optim.Adam(model.parameters(), rate), torch.Generator().manual_seed(seed)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * (len(data.images) // BATCH))
    model.train()
    for _ in range(epochs):
        for chosen in torch.randperm(len(data.images), generator=order).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(data.images[chosen]), data.labels[chosen]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(run: Callable[[Tensor], Tensor], data: Digits) -> float:
    """In percent."""
    classes = torch.cat([run(batch).argmax(1) for batch in data.test_images.split(500)])
    return 100 * (classes == data.test_labels).double().mean().item()
