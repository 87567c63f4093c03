"""Each library's layers at 4 bits: one scale for each tensor, signed weights and an unsigned ReLU."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from networks import BITS, Layers


def of_torch() -> Layers:
    return Layers(nn.Conv2d, nn.Linear, nn.ReLU)


def of_core() -> Layers:
    from core.nn import QuantConv2d, QuantLinear, QuantReLU
    from core.quant import Int

    conv, linear = (functools.partial(layer, weight_quant=Int(BITS)) for layer in (QuantConv2d, QuantLinear))
    return Layers(conv, linear, lambda: QuantReLU(Int(BITS)))


def of_brevitas() -> Layers:
    """Its scales collect statistics for one step rather than 300, so that the steps after that are timed."""
    from brevitas.nn import QuantConv2d, QuantLinear, QuantReLU

    conv, linear = (functools.partial(layer, weight_bit_width=BITS) for layer in (QuantConv2d, QuantLinear))
    return Layers(conv, linear, lambda: QuantReLU(bit_width=BITS, collect_stats_steps=1))


def of_torchao() -> Layers:
    from torchao.quantization.pt2e import FusedMovingAvgObsFakeQuantize

    top = (1 << (BITS - 1)) - 1
    signed = {"quant_min": -top, "quant_max": top, "dtype": torch.int8, "qscheme": torch.per_tensor_symmetric}

    class Conv(nn.Conv2d):
        def __init__(self, *args: int, **kwargs: int) -> None:
            super().__init__(*args, **kwargs)
            self.quantize = FusedMovingAvgObsFakeQuantize(**signed)

        def forward(self, x: Tensor) -> Tensor:
            return self._conv_forward(x, self.quantize(self.weight), self.bias)

    class Linear(nn.Linear):
        def __init__(self, *args: int, **kwargs: int) -> None:
            super().__init__(*args, **kwargs)
            self.quantize = FusedMovingAvgObsFakeQuantize(**signed)

        def forward(self, x: Tensor) -> Tensor:
            return F.linear(x, self.quantize(self.weight), self.bias)

    unsigned = {"quant_min": 0, "quant_max": (1 << BITS) - 1, "dtype": torch.uint8}
    return Layers(Conv, Linear, lambda: nn.Sequential(nn.ReLU(), FusedMovingAvgObsFakeQuantize(**unsigned)))
