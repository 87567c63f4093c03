"""Times a training step of the MLP in MXFP4, in 4-bit groups and in FP8, beside float and Brevitas."""

import argparse
import functools

import torch
from torch import nn

import steps
from core import nn as qnn
from core.quant import MX, Float, Int
from networks import Layers
from printing import cpu, table


def of_core(weight: object, activation: object) -> Layers:
    linear = functools.partial(qnn.QuantLinear, weight_quant=weight, input_quant=activation)
    return Layers(nn.Conv2d, linear, nn.ReLU)


def of_brevitas(name: str) -> Layers:
    from brevitas.inject.enum import RestrictValueType, ScalingPerOutputType
    from brevitas.nn import QuantLinear
    from brevitas.quant import float_quant_ocp, mx_quant_ocp

    fp4 = {"bit_width": 4, "exponent_bit_width": 2, "mantissa_bit_width": 1}
    groups = {"scaling_per_output_type": ScalingPerOutputType.GROUP, "restrict_scaling_type": RestrictValueType.FP}
    options = {
        "MXFP4": {
            "weight_quant": mx_quant_ocp.MXFloat8e4m3Weight.let(**fp4),
            "input_quant": mx_quant_ocp.MXFloat8e4m3Act.let(**fp4, group_dim=-1),
        },
        "MXFP4 weights": {"weight_quant": mx_quant_ocp.MXFloat8e4m3Weight.let(**fp4)},
        "4-bit weights in groups of 32": {"weight_quant": mx_quant_ocp.MXInt8Weight.let(bit_width=4, **groups)},
        "FP8": {
            "weight_quant": float_quant_ocp.Fp8e4m3OCPWeightPerTensorFloat,
            "input_quant": float_quant_ocp.Fp8e4m3OCPActPerTensorFloat.let(collect_stats_steps=1),
        },
    }
    return Layers(nn.Conv2d, functools.partial(QuantLinear, **options[name]), nn.ReLU)


# The specs of each linear layer's weight and input.
FORMATS = {
    "MXFP4": (MX("e2m1"), MX("e2m1")),
    "MXFP4 weights": (MX("e2m1"), None),
    "4-bit weights in groups of 32": (Int(4, group_size=32), None),
    "FP8": (Float("e4m3fn"), Float("e4m3fn")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each format (default: 15)")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name, specs in FORMATS.items():
        ours = dict.fromkeys((steps.NATIVE, steps.PORTABLE), functools.partial(of_core, *specs))
        libraries = {
            steps.FLOAT: steps.LIBRARIES[steps.FLOAT],
            **ours,
            "Brevitas": functools.partial(of_brevitas, name),
        }
        _, *ratios = (cost.ratio for cost in steps.compare("MLP", libraries, args.seconds, args.device).values())
        rows.append([name, *(f"{ratio:.2f}" for ratio in (*ratios, ratios[0] / ratios[-1]))])
    print(f"{cpu()}. Time over float's:\n")
    print(table(["Format", steps.NATIVE, steps.PORTABLE, "Brevitas", "core-quant over Brevitas"], rows))


if __name__ == "__main__":
    main()
