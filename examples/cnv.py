"""Trains a network in the style of CNV, FINN's six-layer convolutional one, on MNIST, and exports it for FINN."""

import sys

import mnist
import torch
from torch import nn

from core.nn import QuantConv2d, QuantIdentity, QuantLinear
from core.quant import Fixed, Int


def network(weight_bits: int, act_bits: int, width: int) -> nn.Module:
    """CNV has a `width` of 64. Only the first layer pads, from 28 to CNV's 32 pixels: a sign has no code for zero."""
    options = {"bias": False, "weight_quant": mnist.weight_spec(weight_bits)}

    def convolution(inputs: int, outputs: int, padding: int = 0) -> list[nn.Module]:
        layer = QuantConv2d(inputs, outputs, 3, padding=padding, **options)
        return [layer, nn.BatchNorm2d(outputs), mnist.activation(act_bits)]

    def linear(inputs: int, outputs: int) -> list[nn.Module]:
        return [QuantLinear(inputs, outputs, **options), nn.BatchNorm1d(outputs), mnist.activation(act_bits)]

    return nn.Sequential(
        QuantIdentity(Int(8, scale=Fixed(2.0**-6))),
        *convolution(1, width, padding=2),
        *convolution(width, width),
        nn.MaxPool2d(2),
        *convolution(width, 2 * width),
        *convolution(2 * width, 2 * width),
        nn.MaxPool2d(2),
        *convolution(2 * width, 4 * width),
        *convolution(4 * width, 4 * width),
        nn.Flatten(),
        *linear(4 * width, 8 * width),
        *linear(8 * width, 8 * width),
        QuantLinear(8 * width, 10, **options),
    )


def main() -> int:
    parser = mnist.parser(__doc__, epochs=5)
    parser.add_argument("--width", type=int, default=16, help="the first layer's channels")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    output = options.output or f"cnv_w{options.weights}a{options.activations}.onnx"
    return mnist.run(network(options.weights, options.activations, options.width), options, output)


if __name__ == "__main__":
    sys.exit(main())
