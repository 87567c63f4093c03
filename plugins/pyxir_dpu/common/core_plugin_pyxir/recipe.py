"""What `core.quantize` builds for a DPU.

Each layer rounds its result once, after its activation, and the tensor keeps that position to its readers. What the
positions must have in common is up to `constraints.py`.
"""

import functools
import math

import torch
from torch import nn

from core.nn import QuantConv2d, QuantEltwiseAdd, QuantLinear
from core.quant import Recipe
from core_plugin_pyxir.arithmetic import LEAKY_SLOPE, NOMINAL_SLOPE
from core_plugin_pyxir.formats import ACTIVATION, BIAS, WEIGHT
from core_plugin_pyxir.layers import DPUAdaptiveAvgPool2d, DPUAvgPool2d, DPULeakyReLU
from core_plugin_pyxir.limits import Limits
from core_plugin_pyxir.windows import pool_window

_AVERAGES = (DPUAvgPool2d, DPUAdaptiveAvgPool2d)


def recipe_for(limits: Limits) -> Recipe:
    """The recipe of a DPU with these limits. A pool that is beyond them keeps the CPU's arithmetic."""
    return Recipe(
        weight=WEIGHT,
        activation=ACTIVATION,
        bias=BIAS,
        activate_early=True,
        replace=functools.partial(_as_on_the_dpu, limits),
        quantize_inputs_of=(QuantEltwiseAdd, nn.MaxPool2d, *_AVERAGES),
        quantize_results_of=(QuantConv2d, QuantLinear, QuantEltwiseAdd, *_AVERAGES),
        quantize_late=True,
        share_cat_scale=True,
    )


def _as_on_the_dpu(limits: Limits, layer: nn.Module, shape: torch.Size) -> nn.Module | None:
    if len(shape) != 4:
        return None
    if isinstance(layer, nn.LeakyReLU):
        is_near = any(math.isclose(layer.negative_slope, x, rel_tol=1e-5) for x in (NOMINAL_SLOPE, LEAKY_SLOPE))
        return DPULeakyReLU(None) if is_near else None
    if not isinstance(layer, nn.AvgPool2d | nn.AdaptiveAvgPool2d):
        return None
    window = pool_window(layer, shape)
    if window is None or window.is_idle or not window.is_uniform:
        return None
    if limits.pool_obstacle(True, window.kernel, window.strides, shape[1]):
        return None
    if isinstance(layer, nn.AdaptiveAvgPool2d):
        return DPUAdaptiveAvgPool2d(layer.output_size)  # type: ignore[arg-type]
    return DPUAvgPool2d(layer.kernel_size, layer.stride, layer.padding)
