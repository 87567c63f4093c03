"""What `core.quantize` builds for both runtimes: int8 with a zero point, and symmetric weights for each channel."""

import torch
from torch import nn

from core.backend import QuantResample, Recipe
from core.nn import QuantActivation, QuantSigmoid, QuantTanh
from core.quant import Fixed, Int
from core_plugin_tflite.operations import AVERAGE_POOLS, PROBABILITY_SCALE, TANH_SCALE, is_linear_resize, mean_dims

_PROBABILITY = Int(8, signed=False, scale=Fixed(PROBABILITY_SCALE))


def _replace(layer: nn.Module, shape: torch.Size) -> nn.Module | None:
    """Some kernels fix their output's grid, and some keep their input's."""
    if isinstance(layer, nn.Sigmoid):
        return QuantSigmoid(_PROBABILITY)
    if isinstance(layer, nn.Tanh):
        return QuantTanh(Int(8, scale=Fixed(TANH_SCALE)))
    if isinstance(layer, nn.Softmax):
        return QuantActivation(layer, _PROBABILITY)
    if isinstance(layer, nn.Hardsigmoid):
        return QuantActivation(layer, Int(8, signed=False, scale=Fixed(1 / 255)))
    has_windows = isinstance(layer, AVERAGE_POOLS) and mean_dims(layer, shape) is None
    return QuantResample(layer) if has_windows or is_linear_resize(layer) else None


RECIPE = Recipe(
    weight=Int(8, per_channel=True),
    low_bit_weight=Int(4, per_channel=True, narrow=False),
    activation=Int(8, symmetric=False),
    activate_early=True,
    replace=_replace,
    quantize_all=True,
)
