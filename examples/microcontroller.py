"""Trains a small CNN for TFLite Micro, runs its file there, and writes it as a C array. Needs scikit-learn."""

import argparse
from pathlib import Path

import numpy as np
import torch
from digits import digits
from fine_tune import train
from tflite_micro.python.tflite_micro.runtime import Interpreter
from torch import Tensor, nn

import core
from core_plugin_tflite import write_c_array


def network() -> nn.Module:
    def unit(inputs: int, outputs: int, kernel: int, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, padding="same", groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())

    features = unit(1, 16, 3), unit(16, 16, 3, groups=16), unit(16, 24, 1), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(24 * 4 * 4, 10))


def run_in_micro(content: bytes, arena_bytes: int, images: Tensor) -> Tensor:
    """As firmware does: int8 codes in and out, with the channels last."""
    interpreter, logits = Interpreter.from_bytes(content, arena_size=arena_bytes), []
    given, found = interpreter.get_input_details(0), interpreter.get_output_details(0)
    given, found = given["quantization_parameters"], found["quantization_parameters"]
    for image in images.movedim(1, -1).numpy():
        codes = np.rint(image[None] / given["scales"]) + given["zero_points"]
        interpreter.set_input(codes.clip(-128, 127).astype(np.int8), 0)
        interpreter.invoke()
        logits.append((interpreter.get_output(0) - found["zero_points"]).astype(np.float32) * found["scales"])
    return torch.from_numpy(np.concatenate(logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight-bits", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=10, help="in float, and again after quantizing")
    parser.add_argument("--output", type=Path, default="firmware", help="the folder for the file and its C array")
    options = parser.parse_args()
    torch.manual_seed(0)
    train_images, test_images, train_labels, test_labels = digits()
    model = network()
    train(model, train_images, train_labels, options.epochs)

    model = core.quantize(model, "tflite_micro", train_images[:1], weight_bits=options.weight_bits)
    core.calibrate(model, [train_images], progress=False)
    train(model, train_images, train_labels, options.epochs)
    artifact = core.export(model, "tflite_micro")
    needs = write_c_array(artifact, options.output, "digits")
    artifact.save(options.output / "digits.tflite")

    with torch.no_grad():
        in_torch, in_micro = model(test_images), run_in_micro(artifact.model, needs.arena_bytes, test_images)
    print(f"Accuracy in TFLite Micro: {(in_micro.argmax(1) == test_labels).float().mean():.1%}")
    print(f"Logits that differ from PyTorch's: {int((in_torch != in_micro).sum())} of {in_torch.numel()}")
    print(f"It needs {needs}\nWrote digits.tflite, digits.c and digits.h to {options.output}.")


if __name__ == "__main__":
    main()
