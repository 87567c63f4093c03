"""The kinds of grid. To add one, subclass `Kind` and list it in `KINDS`.

Nothing else needs to know it: code that relies on integers asks `Grid.is_integer` or `Grid.is_uniform`, and a handler
gets only the kinds that it claims.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from core.function import round_ste
from core.kernels import ROUNDING, fake_binarize, fake_quantize
from core.kernels.precision import widest_dtype

_FLOAT32_BITS = 24  # it holds every integer of this width


class Kind(ABC):
    """How real values become codes. Each method takes the `Grid`, whose members of the same names have the details."""

    is_integer = is_uniform = False

    def name(self, grid: Any) -> str:
        return str(grid.kind)

    @abstractmethod
    def code_range(self, grid: Any) -> tuple[int, int]: ...

    @abstractmethod
    def steps(self, grid: Any, x: Tensor) -> Tensor: ...

    @abstractmethod
    def encode(self, grid: Any, x: Tensor) -> Tensor: ...

    def snap(self, grid: Any, x: Tensor, clip_gradient: bool, relu: bool) -> Tensor:
        """`x` moved onto the grid. By default, the gradient passes straight through everywhere."""
        x = x.relu() if relu else x
        scale: Tensor = grid.scale
        return self.steps(grid, x.detach()) * scale + torch.where(x.isinf(), 0.0, x - x.detach())


class Integers(Kind):
    is_integer = is_uniform = True

    def name(self, grid: Any) -> str:
        return f"{'int' if grid.signed else 'uint'}{grid.bits}"

    def code_range(self, grid: Any) -> tuple[int, int]:
        half = 2 ** (grid.bits - 1)  # torch 2.9 cannot compile a shift by a width that varies
        return (int(grid.narrow) - half, half - 1) if grid.signed else (0, 2 * half - 1 - int(grid.narrow))

    def steps(self, grid: Any, x: Tensor) -> Tensor:
        steps = ROUNDING[grid.rounding](_in_steps(x, grid))
        steps = steps.to(widest_dtype(steps)) if grid.bits > _FLOAT32_BITS else steps
        zero = 0.0 if grid.zero_point is None else grid.zero_point.detach().to(steps.dtype)
        low, high = self.code_range(grid)
        return steps.clamp_min_(float(low) - zero).clamp_max_(float(high) - zero).add_(0.0)  # no negative zero

    def encode(self, grid: Any, x: Tensor) -> Tensor:
        steps = self.steps(grid, x)
        return (steps if grid.zero_point is None else steps + grid.zero_point).long()

    def snap(self, grid: Any, x: Tensor, clip_gradient: bool, relu: bool) -> Tensor:
        if relu and (grid.shift is not None or not clip_gradient):
            x, relu = x.relu(), False
        low, high = self.code_range(grid)
        if grid.shift is None:
            return fake_quantize(x, grid.scale, grid.zero_point, low, high, grid.rounding, clip_gradient, relu)
        # The scale is the input's, and the input already carries its gradient.
        options = grid.zero_point, low, high, grid.rounding, clip_gradient
        return fake_quantize(_in_steps(x, grid), x.new_ones(()), *options) * grid.scale.detach()  # type: ignore[no-any-return]


class Signs(Kind):
    is_integer = True

    def code_range(self, grid: Any) -> tuple[int, int]:
        return -1, 1

    def steps(self, grid: Any, x: Tensor) -> Tensor:
        return self.encode(grid, x).to(x.dtype)

    def encode(self, grid: Any, x: Tensor) -> Tensor:
        return torch.where(x >= 0, 1, -1)

    def snap(self, grid: Any, x: Tensor, clip_gradient: bool, relu: bool) -> Tensor:
        return fake_binarize(x.relu() if relu else x, grid.scale, clip_gradient)


KINDS: dict[str, Kind] = {"int": Integers(), "binary": Signs()}


def _in_steps(x: Tensor, grid: Any) -> Tensor:
    steps: Tensor = x / grid.scale.detach()
    return steps if grid.shift is None else round_ste(steps * 2.0**grid.shift) / 2.0**grid.shift
