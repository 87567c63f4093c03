"""What the FINN examples share: the data, the quantizers, the training loop and the report."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm, trange

import core
from core.nn import QuantIdentity, QuantReLU
from core.quant import Binary, Fixed, Int, Ternary

BATCH = 200
Split = tuple[Tensor, Tensor]


def parser(description: str, epochs: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", required=True, help="MNIST as an .npz of x_train, y_train, x_test and y_test")
    options.add_argument("--weights", type=int, default=1, choices=range(1, 9), help="bits for each weight")
    options.add_argument("--activations", type=int, default=1, choices=range(1, 9), help="bits for each activation")
    options.add_argument("--epochs", type=int, default=epochs)
    options.add_argument("--output", help="where to write the file")
    options.add_argument("--seed", type=int, default=0, help="for the first weights and the order of the batches")
    return options


def load(path: str) -> tuple[Split, Split, Split]:
    """Training, validation and test data. Pixels run from -0.25 to 1.75, so that a sign tells ink from paper."""
    with np.load(path) as data:
        (images, labels), test = [
            (torch.tensor(data[f"x_{part}"])[:, None] / 127.5 - 0.25, torch.tensor(data[f"y_{part}"]).long())
            for part in ("train", "test")
        ]
    cut = len(images) * 5 // 6
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test


def weight_spec(bits: int) -> Binary | Ternary | Int:
    """Power-of-two scales keep float32 sums exact, so that the file equals the model bit for bit."""
    return Int(bits, power_of_two=True) if bits > 2 else (Binary if bits == 1 else Ternary)(power_of_two=True)


def activation(bits: int) -> nn.Module:
    """The scale is fixed, since the batch norm before it learns the range."""
    return QuantIdentity(Binary()) if bits == 1 else QuantReLU(Int(bits, scale=Fixed(2.0 ** (1 - bits))))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    """The logits are raw sums. A learned temperature scales them for the loss, and stays out of the model."""
    temperature = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.Adam([*model.parameters(), temperature], fused=True)
    steps = epochs * len(images.split(BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps, pct_start=0.1)
    model.train()
    for _ in trange(epochs, desc="Training", unit="epoch", disable=None):
        for batch in torch.randperm(len(images)).split(BATCH):
            logits = model(images[batch])
            loss = F.cross_entropy(logits / logits.std() * temperature.exp(), labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()


def run(model: nn.Module, options: argparse.Namespace, output: str) -> int:
    """Checks, trains and exports the model, and runs the file on the test set. Returns the exit status."""
    training, validation, test = load(options.data)
    report = core.check(model, "finn", example=training[0][:1])
    print(report, flush=True)
    if not report.ok:
        return 1
    train(model, *training, options.epochs)
    artifact = core.export(model, target="finn", example=training[0][:8])
    artifact.save(output)
    print(artifact.verification)

    with torch.no_grad():
        validated, in_torch = (torch.cat([model(x) for x in part[0].split(BATCH)]) for part in (validation, test))
    in_file = torch.cat([artifact.run(x) for x in tqdm(test[0].split(BATCH), desc="Running the file", disable=None)])
    print(f"Validation accuracy in PyTorch: {_accuracy(validated, validation[1]):.2%}")
    print(f"Test accuracy of {output}: {_accuracy(in_file, test[1]):.2%}")
    print(f"Logits that differ from PyTorch's: {int((in_file != in_torch).sum())} of {in_file.numel()}")
    return 0 if torch.equal(in_file, in_torch) else 1


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return (logits.argmax(1) == labels).float().mean().item()
