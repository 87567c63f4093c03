"""Trains a 4-bit CNN on scikit-learn's handwritten digits, exports it, and runs the file in ONNX Runtime."""

import argparse
import copy
import sys
import time

import onnxruntime
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

import core
from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import Int, IntBias

GOAL = 0.97
EPOCHS = 40
BATCH = 64


def network() -> nn.Module:
    """All weights and activations have 4 bits. Power-of-two scales and integer biases make the file exact."""
    four = Int(4, power_of_two=True)
    weights = {"weight_quant": Int(4, power_of_two=True, per_channel=True), "bias_quant": IntBias()}
    # IntBias needs its input's scale, which `return_quant_tensor` hands on.
    return nn.Sequential(
        QuantIdentity(Int(4, signed=False, power_of_two=True), return_quant_tensor=True),
        QuantConv2d(1, 32, 3, padding=1, **weights),
        QuantReLU(four, return_quant_tensor=True),
        QuantConv2d(32, 32, 3, padding=1, **weights),
        QuantReLU(four, return_quant_tensor=True),
        nn.MaxPool2d(2),
        QuantConv2d(32, 64, 3, padding=1, **weights),
        QuantReLU(four, return_quant_tensor=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        QuantLinear(64 * 2 * 2, 10, **weights),
    )


def digits() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    data = load_digits()
    images = (data.images[:, None] / 16).astype("float32")
    parts = train_test_split(images, data.target, test_size=0.25, random_state=0, stratify=data.target)
    return [torch.from_numpy(part) for part in parts]


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    steps = EPOCHS * len(images.split(BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    model.train()
    for _ in trange(EPOCHS, desc="Training", unit="epoch", disable=None):
        for batch in torch.randperm(len(images)).split(BATCH):
            loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()


def in_float(model: nn.Module) -> nn.Module:
    """A copy without its quantizers."""
    twin = copy.deepcopy(model)
    for layer in twin:
        for slot in list(dict(layer.named_children())):
            setattr(layer, slot, None)
    return twin


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="digits.onnx", help="where to write the file")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the order of the batches")
    options = parser.parse_args()
    start = time.perf_counter()
    torch.manual_seed(options.seed)
    train_images, test_images, train_labels, test_labels = digits()
    model = network()

    print(core.check(model, "standard", example=train_images[:1]), flush=True)
    train(model, train_images, train_labels)
    artifact = core.export(model, target="standard")
    artifact.save(options.output)

    with torch.no_grad():
        in_torch = model(test_images)
    session = onnxruntime.InferenceSession(options.output)
    in_runtime = torch.from_numpy(session.run(None, {"input": test_images.numpy()})[0])
    accuracies = [(logits.argmax(1) == test_labels).float().mean().item() for logits in (in_torch, in_runtime)]
    print(f"Accuracy on {len(test_images)} held-out images")
    print(f"  PyTorch:      {accuracies[0]:.2%}")
    print(f"  ONNX Runtime: {accuracies[1]:.2%}")
    print(f"  Logits that differ: {int((in_torch != in_runtime).sum())} of {in_torch.numel()}")
    print(artifact.verification)
    print("Beside the same weights in float:")
    print(core.compare(in_float(model), artifact, [test_images]))
    print(f"Wrote {options.output}, in {time.perf_counter() - start:.0f} s in all.")
    return 0 if min(accuracies) >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
