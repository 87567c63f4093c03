"""Lets each layer of a CNN find its own bit widths, under a loss on their cost, and exports it. Needs scikit-learn."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from digits import digits
from fine_tune import BATCH, Network
from torch import Tensor, nn

import core
from core.quant import LearnedBits


def train(model: nn.Module, data: tuple[Tensor, Tensor], epochs: int, cost: Callable = lambda: 0) -> None:
    images, labels = data
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * len(images.split(BATCH)))
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            (F.cross_entropy(model(images[batch]), labels[batch]) + cost()).backward()
            optimizer.step()
            schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="standard")
    parser.add_argument("--price", type=float, default=0.003, help="of one more bit everywhere, in units of the loss")
    parser.add_argument("--epochs", type=int, default=10, help="for each of the three stages")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="learned_bits.onnx", help="where to write the file")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    images, test_images, labels, test_labels = digits()

    def show(stage: str, run: Callable[[Tensor], Tensor]) -> None:
        accuracy, costs = (run(test_images).argmax(1) == test_labels).float().mean(), core.summary(model, images[:1])
        print(f"{stage:<8} {accuracy:.2%}, {costs.size_bits} bits, {costs.bit_operations} bit operations")

    model: nn.Module = Network()
    train(model, (images, labels), options.epochs)
    show("Float", model)

    model = core.quantize(model, options.target, images[:1], weight_bits=LearnedBits(8), act_bits=LearnedBits(8))
    core.calibrate(model, images.split(256), progress=False)
    show("8 bits", model)

    widths = core.BitWidthLoss(model)
    train(model, (images, labels), options.epochs, lambda: options.price * (widths.weights() + widths.activations()))
    widths.freeze()
    train(model, (images, labels), options.epochs)
    show("Learned", model)
    show("File", core.export(model, options.target, path=options.output).run)
    print(core.summary(model))


if __name__ == "__main__":
    main()
