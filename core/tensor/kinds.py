"""The kinds of grid. To add one, subclass `Kind` and list it in `KINDS`.

Nothing else needs to know it: code that relies on integers asks `Grid.is_integer` or `Grid.is_uniform`, and a handler
gets only the kinds that it claims.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from core.function import round_ste
from core.kernels import fake_binarize, fake_quantize, quantize_groups
from core.kernels.precision import widest_dtype
from core.kernels.rounding import Mode, binade, rounded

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
        steps = rounded(_in_steps(x, grid), grid.rounding)
        steps = steps.to(widest_dtype(steps)) if grid.bits > _FLOAT32_BITS else steps
        zero = 0.0 if grid.zero_point is None else grid.zero_point.detach().to(steps.dtype)
        low, high = self.code_range(grid)
        if grid.overflow == "wrap":  # in this order, no sum rounds. Infinity has no remainder, and saturates
            count = float(high - low + 1)
            wrapped = (steps.remainder(count) + (zero - low)).remainder(count) - (zero - low)
            steps = torch.where(steps.isinf(), steps, wrapped)
        return steps.clamp_min_(float(low) - zero).clamp_max_(float(high) - zero).add_(0.0)  # no negative zero

    def encode(self, grid: Any, x: Tensor) -> Tensor:
        steps = self.steps(grid, x)
        return (steps if grid.zero_point is None else steps + grid.zero_point).long()

    def snap(self, grid: Any, x: Tensor, clip_gradient: bool, relu: bool) -> Tensor:
        if relu and (grid.shift is not None or grid.overflow == "wrap"):
            x, relu = x.relu(), False
        low, high = self.code_range(grid)
        if grid.shift is None:
            y = _snapped(x, grid, grid.scale, low, high, grid.rounding, clip_gradient, relu)
            if grid.overflow == "wrap":  # with the gradients of saturation, which widen a learned range
                return self.steps(grid, x.detach()) * grid.scale.detach() + (y - y.detach())  # type: ignore[no-any-return]
            return y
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


class Minifloats(Kind):
    """Codes are bit patterns, without a negative zero. The kernels work in units of the widest step."""

    def name(self, grid: Any) -> str:
        return str(grid.minifloat.name)

    def code_range(self, grid: Any) -> tuple[int, int]:
        return 0, 2**grid.bits - 1

    def steps(self, grid: Any, x: Tensor) -> Tensor:
        unit, largest = grid.minifloat.widest_step, grid.minifloat.largest
        steps: Tensor = rounded(x / (grid.scale.detach() * unit), _tapered(grid)) * unit
        return steps.clamp_(-largest, largest).add_(0.0)

    def encode(self, grid: Any, x: Tensor) -> Tensor:
        steps, form = self.steps(grid, x), grid.minifloat
        step = (binade(steps) * 2.0**-form.mantissa_bits).clamp(min=form.finest_step)
        octaves = torch.log2(step / form.finest_step).round().long()
        return (steps < 0) * 2 ** (grid.bits - 1) + octaves * 2**form.mantissa_bits + (steps.abs() / step).long()  # type: ignore[no-any-return]

    def snap(self, grid: Any, x: Tensor, clip_gradient: bool, relu: bool) -> Tensor:
        unit = grid.minifloat.widest_step
        high = grid.minifloat.largest / unit
        return _snapped(
            x, grid, grid.scale if unit == 1 else grid.scale * unit, -high, high, _tapered(grid), clip_gradient, relu
        )


KINDS: dict[str, Kind] = {"int": Integers(), "binary": Signs(), "float": Minifloats()}


def _tapered(grid: Any) -> Mode:
    form = grid.minifloat
    return grid.rounding, form.mantissa_bits, form.finest_step / form.widest_step


def _snapped(
    x: Tensor, grid: Any, scale: Tensor, low: float, high: float, mode: Mode, clips: bool, relu: bool
) -> Tensor:
    has_runs = (grid.block is not None or grid.dynamic is not None) and scale.dim() == x.dim() > 0
    if relu and (has_runs or not clips):
        x, relu = x.relu(), False
    size = 1 if not has_runs else x.shape[-1] if scale.shape[-1] == 1 else grid.block[-1] if grid.block else 1
    if size > 1:
        return quantize_groups(x, scale, grid.zero_point, low, high, mode, clips, size)
    return fake_quantize(x, scale, grid.zero_point, low, high, mode, clips, relu)


def _in_steps(x: Tensor, grid: Any) -> Tensor:
    steps: Tensor = x / grid.scale.detach()
    return steps if grid.shift is None else round_ste(steps * 2.0**grid.shift) / 2.0**grid.shift
