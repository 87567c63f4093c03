"""How the model's grids and constants look in a file."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core import Grid, QuantTensor

LOWEST, HIGHEST = -128, 127


class Int8(NamedTuple):
    """The values `(code - zero_point) * scale`. The scale is a float32."""

    scale: float
    zero_point: int = 0

    @classmethod
    def of(cls, grid: Grid) -> "Int8":
        """The grid's lowest step gets the lowest code, so that saturation is the ReLU of an unsigned one."""
        return cls(grid.scale.item(), LOWEST - int(grid.step_range[0]))

    def clamp(self, steps: Tensor) -> Tensor:
        return steps.clamp(LOWEST - self.zero_point, HIGHEST - self.zero_point)


class Operand(NamedTuple):
    """`steps` are `code - zero_point`, in int64."""

    steps: Tensor
    form: Int8

    @classmethod
    def of(cls, x: QuantTensor) -> "Operand":
        return cls(x.grid.steps(x.value).long(), Int8.of(x.grid))

    @classmethod
    def constant(cls, values: Tensor | float) -> "Operand":
        """The largest in size is exact, up to the float32 of the scale."""
        values = torch.as_tensor(values).detach().float()
        scale = float32(float(values.abs().max()) / HIGHEST) or 1.0
        return cls((values / scale).round().long(), Int8(scale))


def float32(x: float) -> float:
    return float(np.float32(x))


def fits_int8(grid: Grid | None) -> bool:
    """Whether it is an activation's grid that a file can hold."""
    if grid is None or not (grid.is_uniform and grid.per_tensor) or grid.overflow != "saturate":
        return False
    return grid.max_code - grid.min_code <= HIGHEST - LOWEST and grid.shift is None


def weight_bits(weight: QuantTensor) -> int | None:
    """The width that the file needs for these steps: 4 or 8. None if neither holds them."""
    low, high = weight.grid.step_range
    return 4 if low >= -8 and high <= 7 else 8 if low >= -HIGHEST and high <= HIGHEST else None
