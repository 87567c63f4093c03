"""Trains an MLP and a CNN on MNIST, and compares PyTorch with FINN's RTL for them, simulated in Verilator.

    python benchmarks/fpga_rtl.py mnist.npz

It needs tox's `finn` environment, and Verilator on the PATH. The file is Keras's, with `x_train`, `y_train` and so on.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import core
from core.nn import QuantIdentity
from core.quant import Fixed, Int
from printing import table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from finn_rtl import simulate
from fpga_networks import CoreKit, block, dense

KIT = CoreKit(4, 4)
NETWORKS = {
    "MLP": lambda: [nn.Flatten(), *dense(KIT, 784, 64, 64, 10)],
    "CNN": lambda: [
        *block(KIT, 1, 8, stride=2, padding=1),
        *block(KIT, 8, 16, stride=2),
        nn.Flatten(),
        *dense(KIT, 576, 10),
    ],
}


def trained(name, images, labels):
    torch.manual_seed(0)
    model = nn.Sequential(QuantIdentity(Int(8, signed=False, scale=Fixed(1 / 256))), *NETWORKS[name]())
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for batch in torch.randperm(len(images)).split(64):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch] / 256), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def row(name, data, count):
    model = trained(name, torch.tensor(data["x_train"][:, None]), torch.tensor(data["y_train"]).long())
    pixels = torch.tensor(data["x_test"][:count, None])
    artifact = core.export(model, "finn", pixels[:1] / 256, integer_input=True, integer_output=True)
    with tempfile.TemporaryDirectory() as folder:
        sums, layers = simulate(artifact, pixels, folder, target_fps=20_000)
    (facts,) = (json.loads(each.value) for each in artifact.model.metadata_props if "integer_output" in each.key)
    scores = sums * facts["scale"] + facts["offset"]
    differing = (scores != model(pixels / 256).detach().numpy()).sum()
    accuracy = (scores.argmax(1) == data["y_test"][:count]).mean()
    return [name, str(len(layers)), f"{accuracy:.1%}", f"{differing} of {scores.size:,}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    rows = [row(name, np.load(options.data), options.images) for name in NETWORKS]
    print(table(["Network", "RTL layers", "Accuracy in RTL", "Outputs that differ"], rows))
