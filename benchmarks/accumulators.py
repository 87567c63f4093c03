"""Trains 4-bit networks with narrow accumulators on MNIST, beside Brevitas's A2Q+. It prints Markdown."""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from torch import Tensor, nn

import core
import layers as kits
import mnist_training as mnist
from core import nn as qnn
from core.quant import Int
from networks import BITS, Layers
from printing import table


def of_core(accumulator: int) -> tuple[Layers, nn.Module]:
    """The layers, and the input's quantizer."""
    weights = Int(BITS, per_channel=True, accumulator_bits=accumulator)
    conv, linear = (functools.partial(layer, weight_quant=weights) for layer in (qnn.QuantConv2d, qnn.QuantLinear))
    relu = functools.partial(qnn.QuantReLU, Int(BITS), return_quant_tensor=True)
    return Layers(conv, linear, relu), relu()


def of_brevitas(accumulator: int) -> tuple[Layers, nn.Module]:
    from brevitas import nn as bnn
    from brevitas.quant import Int8AccumulatorAwareZeroCenterWeightQuant as A2QPlus

    weights = {"weight_quant": A2QPlus, "weight_bit_width": BITS, "weight_accumulator_bit_width": accumulator}
    conv, linear = (functools.partial(layer, **weights) for layer in (bnn.QuantConv2d, bnn.QuantLinear))
    relu = functools.partial(bnn.QuantReLU, bit_width=BITS, return_quant_tensor=True)
    return Layers(conv, linear, relu), relu()


def start_core(model: nn.Module, trained: nn.Module, x: Tensor) -> None:
    model.load_state_dict(trained.state_dict(), strict=False)


def start_brevitas(model: nn.Module, trained: nn.Module, x: Tensor) -> None:
    """With the projection that A2Q+ prescribes for pretrained weights."""
    from brevitas_examples.imagenet_classification.a2q.ep_init import apply_ep_init

    model.load_state_dict(trained.state_dict(), strict=False)
    apply_ep_init(model, x)


def mlp(layers: Layers, entry: nn.Module) -> nn.Module:
    hidden = [layer for inputs in (784, 64, 64) for layer in layers.linear_block(inputs, 64)]
    return nn.Sequential(nn.Flatten(), entry, *hidden, layers.linear(64, 10))


def mlp_without_norms(layers: Layers, entry: nn.Module) -> nn.Module:
    hidden = [layer for inputs in (784, 128) for layer in (layers.linear(inputs, 128), layers.relu())]
    return nn.Sequential(nn.Flatten(), entry, *hidden, layers.linear(128, 10))


def cnn(layers: Layers, entry: nn.Module) -> nn.Module:
    features = [*layers.conv_block(1, 16, 3, stride=2), *layers.conv_block(16, 32, 3, stride=2)]
    return nn.Sequential(nn.Unflatten(1, (1, 28)), entry, *features, nn.Flatten(), layers.linear(32 * 36, 10))


NETWORKS = {"MLP": mlp, "MLP without norms": mlp_without_norms, "CNN": cnn}
LIBRARIES = {"core-quant": (of_core, start_core), "Brevitas, A2Q+": (of_brevitas, start_brevitas)}


def spread(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with mnist.npz")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="measure on the end of the training set, for tuning")
    args = parser.parse_args()
    torch.set_num_threads(1)
    data, rows = mnist.load(args.data, args.validate), []
    for name, build in NETWORKS.items():
        floats = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            floats.append(mnist.train(build(kits.of_torch(), nn.ReLU()), data, args.epochs, seed))
        for accumulator in (12, 10):
            rows.append([name, str(accumulator), spread([mnist.accuracy(each, data) for each in floats])])
            for library, start in LIBRARIES.values():
                scores = []
                for seed, trained in enumerate(floats):
                    model = build(*library(accumulator))
                    start(model, trained, data.images[: mnist.BATCH])
                    scores.append(mnist.accuracy(mnist.train(model, data, args.epochs, seed), data))
                    if library is of_core:
                        found = core.summary(model, data.images[:1]).layers
                        assert max(each.accumulator_bits or 0 for each in found) <= accumulator
                rows[-1].append(spread(scores))
    print(table(["Network", "Accumulator", "Float", *LIBRARIES], rows))


if __name__ == "__main__":
    main()
