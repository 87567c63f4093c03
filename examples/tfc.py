"""Trains TFC, the small fully connected network of the FINN papers, on MNIST, and exports it for FINN."""

import sys

import mnist
import torch
from torch import nn

from core.nn import QuantLinear


def network(weight_bits: int, act_bits: int) -> nn.Module:
    """784-64-64-64-10. The input is quantized like the activations."""
    options = {"bias": False, "weight_quant": mnist.weight_spec(weight_bits)}
    layers = [nn.Flatten(), mnist.activation(act_bits), nn.Dropout(0.1)]
    for inputs in (784, 64, 64):
        layers += [QuantLinear(inputs, 64, **options), nn.BatchNorm1d(64), mnist.activation(act_bits)]
    return nn.Sequential(*layers, QuantLinear(64, 10, **options))


def main() -> int:
    options = mnist.parser(__doc__, epochs=30).parse_args()
    torch.manual_seed(options.seed)
    output = options.output or f"tfc_w{options.weights}a{options.activations}.onnx"
    return mnist.run(network(options.weights, options.activations), options, output)


if __name__ == "__main__":
    sys.exit(main())
