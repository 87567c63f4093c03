"""Layers that compute as the DPU does, where that differs from torch. Pickled models name these classes."""

from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from core import ConfigError, QuantTensor
from core.nn import QuantActivation, QuantAdaptiveAvgPool2d, QuantAvgPool2d
from core_plugin_pyxir import arithmetic
from core_plugin_pyxir.formats import ACTIVATION


def pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * 2 if len(values) == 1 else values


def tiles(size: Sequence[int], output_size: Any) -> tuple[int, ...] | None:
    """The one window of an adaptive pool. None if its windows differ."""
    sides = [(side, count or side) for side, count in zip(size[-2:], pair(output_size), strict=True)]
    return None if any(side % count for side, count in sides) else tuple(side // count for side, count in sides)


class DPUAvgPool2d(QuantAvgPool2d):
    """`QuantAvgPool2d` with the DPU's multiplier, such as 7/64 for 3x3, in the place of the division."""

    homogeneous = True

    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0, **quantizers: Any) -> None:
        for option in quantizers.keys() & {"ceil_mode", "count_include_pad", "divisor_override"}:
            raise ConfigError("the DPU has one factor for all windows.", f"Leave out `{option}`.", type(self).__name__)
        super().__init__(kernel_size, stride, padding, **quantizers)

    def compute(self, x: Tensor | QuantTensor) -> Tensor | QuantTensor:
        return _averaged(x, pair(self.kernel_size), pair(self.stride), pair(self.padding))


class DPUAdaptiveAvgPool2d(QuantAdaptiveAvgPool2d):
    """`QuantAdaptiveAvgPool2d` with the DPU's multiplier. The windows must tile the input."""

    homogeneous = True

    def compute(self, x: Tensor | QuantTensor) -> Tensor | QuantTensor:
        kernel = tiles(x.shape, self.output_size)
        if kernel is None:
            cause = f"equal windows cannot pool {x.shape[-2]}x{x.shape[-1]} to {self.output_size}."
            raise ConfigError(cause, "Use an input whose sides are multiples of the output's.", self)
        return _averaged(x, kernel, kernel, (0, 0))


def _averaged(
    x: Tensor | QuantTensor, kernel: Sequence[int], strides: Sequence[int], padding: Sequence[int]
) -> Tensor | QuantTensor:
    y = arithmetic.average(x.value if isinstance(x, QuantTensor) else x, kernel, strides, padding)
    if not (isinstance(x, QuantTensor) and x.grid.per_tensor and x.grid.zero_point is None and x.grid.is_uniform):
        return y
    multiplier, shift = arithmetic.pool_factor(*kernel)
    growth = (multiplier * kernel[0] * kernel[1] - 1).bit_length()
    return QuantTensor(y, attrs.evolve(x.grid, scale=x.scale / (1 << shift), bits=x.bit_width + growth, shift=None))


class Leaky(nn.LeakyReLU):
    def __init__(self) -> None:
        super().__init__(arithmetic.LEAKY_SLOPE)

    def forward(self, input: Tensor) -> Tensor:
        return arithmetic.leaky(input)


class DPULeakyReLU(QuantActivation):
    """The DPU's leaky ReLU, whose slope is 26/256, then a quantizer. The keywords are those of `QuantActivation`."""

    homogeneous = True

    def __init__(self, act_quant: Any = ACTIVATION, **options: Any) -> None:
        super().__init__(Leaky(), act_quant, **options)
