"""How far `ptq.optimize` is above `calibrate` with 1 to 128 samples, on MLPs and CNNs."""

import argparse
import copy
import itertools
import statistics
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import core
from printing import table

SAMPLES = (1, 2, 4, 8, 16, 32, 64, 128)
FORMATS = {"W8A8": (8, 8), "W4A8": (4, 8), "W4A4": (4, 4)}
MEASURED = 1000


def mlp(*sizes: int) -> nn.Module:
    layers = [x for a, b in itertools.pairwise(sizes) for x in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(depthwise: bool) -> nn.Module:
    def unit(*args: int, **options: int) -> list[nn.Module]:
        return [nn.Conv2d(*args, **options), nn.BatchNorm2d(args[1]), nn.ReLU()]

    middle = [*unit(12, 12, 3, 2, groups=12), *unit(12, 16, 1)] if depthwise else unit(12, 16, 3, 2)
    return nn.Sequential(*unit(1, 12, 5, 2), *middle, nn.Flatten(), nn.Linear(400, 10))


def trained(model: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(images), (400, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model


@torch.no_grad()
def gain(untouched: nn.Module, samples: Tensor, new: Tensor, wanted: Tensor) -> float:
    """In dB."""
    errors = []
    for method in (core.calibrate, core.ptq.optimize):
        model = copy.deepcopy(untouched)
        method(model, samples.split(32), progress=False)
        errors.append((model(new) - wanted).norm())
    return float(20 * (errors[0] / errors[1]).log10())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with mnist.npz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11], help="0 to 3 served to choose the settings")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with np.load(args.data / "mnist.npz") as file:
        digits, labels = torch.tensor(file["x_train"]).float().view(-1, 1, 28, 28) / 255, torch.tensor(file["y_train"])
    gains: dict[tuple[str, str], dict[int, list[float]]] = {}
    for seed in args.seeds:
        torch.manual_seed(seed)
        order = torch.randperm(len(digits))
        train, pool = (digits[order[2000:]], labels[order[2000:]].long()), digits[order[:2000]]
        networks = {
            "MLP 64-64-64-10, random": (mlp(64, 64, 64, 10), torch.randn(2000, 64)),
            "MLP 784-64-64-10": (trained(mlp(784, 64, 64, 10), *train), pool),
            "CNN": (trained(cnn(False), *train), pool),
            "Depthwise CNN": (trained(cnn(True), *train), pool),
        }
        for (name, (model, x)), (label, (weight_bits, act_bits)) in itertools.product(
            networks.items(), FORMATS.items()
        ):
            quantized = core.quantize(model.eval(), "standard", x[:1], weight_bits=weight_bits, act_bits=act_bits)
            new, wanted = x[-MEASURED:], model(x[-MEASURED:]).detach()
            for count in SAMPLES:
                found = gain(quantized, x[count : 2 * count], new, wanted)
                gains.setdefault((name, label), {}).setdefault(count, []).append(found)
    rows = [[*key, *(f"{min(each[count]):+.1f}" for count in SAMPLES)] for key, each in gains.items()]
    print(f"The least gain over the seeds, in dB.\n\n{table(['Network', 'Format', *map(str, SAMPLES)], rows)}\n")
    runs = [[x for each in gains.values() for x in each[count]] for count in SAMPLES]
    rows = [
        [name, *(f"{pick(x):+.1f}" for x in runs)] for name, pick in (("Least", min), ("Median", statistics.median))
    ]
    print(table(["Samples", *map(str, SAMPLES)], rows))


if __name__ == "__main__":
    main()
