"""Quantizes a float CNN to very few bits, and wins its accuracy back by training it further. Needs scikit-learn."""

import argparse

import torch
import torch.nn.functional as F
from digits import digits
from torch import Tensor, nn

import core

BATCH = 64


class Network(nn.Module):
    """Nothing in it knows of quantization."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm1(self.conv1(x)))
        x = F.relu(x + self.norm2(self.conv2(x)))
        return self.head(F.max_pool2d(x, 2).flatten(1))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(images.split(BATCH)))
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="standard")
    parser.add_argument("--bits", type=int, default=2, help="of the weights and the activations")
    parser.add_argument("--epochs", type=int, default=10, help="in float, and again after quantizing")
    parser.add_argument("--output", default="fine_tuned.onnx", help="where to write the file")
    options = parser.parse_args()
    torch.manual_seed(0)
    images, test_images, labels, test_labels = digits()

    def show(stage: str, logits: Tensor) -> None:
        print(f"{stage:<12} {(logits.argmax(1) == test_labels).float().mean():.2%}")

    model = Network()
    train(model, images, labels, options.epochs)
    show("Float", model(test_images))

    quantized = core.quantize(model, options.target, images[:1], weight_bits=options.bits, act_bits=options.bits)
    core.calibrate(quantized, images.split(BATCH), progress=False)
    show("Calibrated", quantized(test_images))

    train(quantized, images, labels, options.epochs)
    show("Fine-tuned", quantized(test_images))

    artifact = core.export(quantized, options.target, path=options.output)
    show("The file", artifact.run(test_images))
    print(artifact.verification)


if __name__ == "__main__":
    main()
