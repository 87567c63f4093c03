"""The nodes of PyXIR's dialect, each with its arithmetic on real values.

Each takes the `vai_quant*` attributes that `annotations` gives. No node of the dialect only rounds, so a node rounds
its own inputs, which changes nothing unless they come from the CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from core.backend import placeholder
from core.backend.onnx.ops import torch_pads
from core_plugin_pyxir import arithmetic
from core_plugin_pyxir.limits import BITS

Ints = Sequence[int]

__all__ = [
    "add",
    "annotations",
    "average_pool",
    "concat",
    "conv",
    "gemm",
    "global_average_pool",
    "leaky_relu",
    "max_pool",
    "pad",
    "relu",
]

DOMAIN = "pyxir"
# On a Conv whose LeakyRelu does the rounding. It is no attribute of the finished file.
UNROUNDED = "unrounded"


def annotations(
    inputs: Ints, output: int | None, weights: int | None = None, biases: int | None = None
) -> dict[str, Any]:
    """The attributes that give these positions, in the order in which PyXIR lists them."""
    given = {"in": inputs, "out": [output], "weights": [weights], "biases": [biases]}
    pairs = {
        f"vai_quant_{name}": [number for position in positions for number in (BITS, position)]
        for name, positions in given.items()
        if None not in positions
    }
    return {"vai_quant": list(pairs), **pairs}


def _input(x: Tensor, quant: dict[str, Any], index: int = 0) -> Tensor:
    return arithmetic.rounded(x, quant["vai_quant_in"][2 * index + 1])


def _output(y: Tensor, quant: dict[str, Any]) -> Tensor:
    return y if UNROUNDED in quant or "vai_quant_out" not in quant else arithmetic.rounded(y, quant["vai_quant_out"][1])


@placeholder(f"{DOMAIN}::Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    group: int,
    pads: Ints | None = None,
    auto_pad: str | None = None,
    **quant: Any,
) -> Tensor:
    """`auto_pad` can only be VALID."""
    padded = F.pad(_input(x, quant), torch_pads(pads or [0] * 4))
    return _output(F.conv2d(padded, weight, bias, [*strides], 0, [*dilations], group), quant)


@placeholder(f"{DOMAIN}::Gemm")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transB: int = 1, **quant: Any) -> Tensor:
    """PyXIR reads no other `transB`."""
    return _output(F.linear(_input(x, quant), weight, bias), quant)


@placeholder(f"{DOMAIN}::Pad")
def pad(x: Tensor, *, pads: Ints, **quant: Any) -> Tensor:
    """With zeros. `pads` has eight entries."""
    return F.pad(_input(x, quant), torch_pads(pads))


@placeholder(f"{DOMAIN}::Relu")
def relu(x: Tensor, **quant: Any) -> Tensor:
    return _input(x, quant).relu()


@placeholder(f"{DOMAIN}::LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = arithmetic.NOMINAL_SLOPE, **quant: Any) -> Tensor:
    """`x` is a convolution's accumulator."""
    return _output(F.leaky_relu(x.double(), arithmetic.LEAKY_SLOPE), quant)


@placeholder(f"{DOMAIN}::Add")
def add(x: Tensor, y: Tensor, **quant: Any) -> Tensor:
    return _output(_input(x, quant) + _input(y, quant, 1), quant)


@placeholder(f"{DOMAIN}::Concat")
def concat(*parts: Tensor, axis: int, **quant: Any) -> Tensor:
    return _output(torch.cat(parts, axis), quant)


@placeholder(f"{DOMAIN}::MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints = (1, 1),
    ceil_mode: int = 0,
    pads: Ints | None = None,
    auto_pad: str | None = None,
    **quant: Any,
) -> Tensor:
    """Unlike a Pad node's zeros, its own `pads` never win."""
    padded = F.pad(_input(x, quant), torch_pads(pads or [0] * 4), value=-torch.inf)
    return F.max_pool2d(padded, [*kernel_shape], [*strides], 0, [*dilations], bool(ceil_mode))


@placeholder(f"{DOMAIN}::AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Ints, strides: Ints, pads: Ints, count_include_pad: int | None = None, **quant: Any
) -> Tensor:
    """The padding always counts."""
    return _output(arithmetic.average(F.pad(_input(x, quant), torch_pads(pads)), kernel_shape, strides), quant)


@placeholder(f"{DOMAIN}::GlobalAveragePool")
def global_average_pool(x: Tensor, **quant: Any) -> Tensor:
    return _output(arithmetic.average(_input(x, quant), [int(side) for side in x.shape[2:]], (1, 1)), quant)


@placeholder(f"{DOMAIN}::Round")
def rounding(x: Tensor, **quant: Any) -> Tensor:
    """Only for the Q/DQ form, where it becomes a QuantizeLinear and a DequantizeLinear."""
    return _input(x, quant)


@placeholder(f"{DOMAIN}::Repeat")
def repeat(x: Tensor, *, factors: Ints) -> Tensor:
    """Only for the Q/DQ form, where it becomes a Resize."""
    return x.repeat_interleave(factors[0], 2).repeat_interleave(factors[1], 3)


@placeholder("Clip")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return x.clamp(low, high)


@placeholder("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.flatten(axis)


@placeholder("AveragePool")
def cpu_average_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints, pads: Ints, count_include_pad: int = 1) -> Tensor:
    return F.avg_pool2d(F.pad(x, torch_pads(pads)), [*kernel_shape], [*strides])


@placeholder("GlobalAveragePool")
def cpu_global_average_pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, [int(side) for side in x.shape[2:]])


PLACEHOLDERS = (conv, gemm, pad, relu, leaky_relu, add, concat, max_pool, average_pool, global_average_pool)
