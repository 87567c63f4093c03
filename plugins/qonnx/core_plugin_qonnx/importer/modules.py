"""Arithmetic of QONNX that the core's specs cannot state."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from core import Grid
from core.quant import Quantizer

# By QONNX's names, in qonnx's own order of operations.
_ROUND: dict[str, Callable[[Tensor], Tensor]] = {
    "ROUND": torch.round,
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "DOWN": lambda x: x.sign() * x.abs().floor(),
    "UP": lambda x: x.sign() * x.abs().ceil(),
    "HALF_UP": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "HALF_DOWN": lambda x: x.sign() * (x.abs() - 0.5).ceil(),
}
MODES = tuple(_ROUND)


class _Scaled(nn.Module):
    """Holds a file's scale, which follows the model to another device but stays float32."""

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(scale.clone())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def same_type(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(same_type, recurse)
        return self


class GivenGrid(_Scaled, Quantizer):
    """A fixed grid with a zero point for each channel, or with scales along other dimensions than the channels."""

    widens = False

    def __init__(self, scale: Tensor, zero_point: Tensor | None, *, clip_gradient: bool, **codes: Any) -> None:
        super().__init__(scale)
        self.zero_point = None if zero_point is None else nn.Buffer(zero_point.clone())
        self.codes, self.clip_gradient = codes, clip_gradient

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        zero_point = None if self.zero_point is None else self.zero_point.to(x.dtype)
        return Grid(scale=self.scale.to(x.dtype), zero_point=zero_point, **self.codes)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in {**self.codes, "scales": tuple(self.scale.shape)}.items())


class Rounding(_Scaled):
    """Rounds as `Quant` does or, with a `shift`, as `Trunc` does. The quantizer after it is left to clamp."""

    def __init__(self, scale: Tensor, zero_point: Tensor, mode: str, shift: int | None = None) -> None:
        super().__init__(scale)
        self.zero_point = nn.Buffer(zero_point.clone())
        self.mode, self.shift = mode, shift

    def forward(self, x: Tensor) -> Tensor:
        codes = x.detach() / self.scale + self.zero_point
        if self.shift is None:
            codes = _ROUND[self.mode](codes)
        else:
            codes = _ROUND[self.mode](codes.round() / 2.0**self.shift) * 2.0**self.shift
        return _straight_through(x, (codes - self.zero_point) * self.scale)

    def extra_repr(self) -> str:
        return f"mode={self.mode}, shift={self.shift}"


class Minifloat(_Scaled):
    """`FloatQuant`. It is no Quantizer, because a Grid would report these values as integers.

    Values beyond `largest` saturate if `overflow` is None, and else become that, with their sign.
    """

    def __init__(
        self, scale: Tensor, mantissa_bits: int, bias: float, largest: float, mode: str, overflow: float | None
    ) -> None:
        super().__init__(scale)
        self.mantissa_bits, self.bias, self.largest = mantissa_bits, bias, largest
        self.mode, self.overflow = mode, overflow

    def forward(self, x: Tensor) -> Tensor:
        scaled = x / self.scale
        exponent = scaled.detach().abs().clamp(min=torch.finfo(torch.float32).tiny).log2().floor()
        step = torch.exp2(exponent.clamp(min=1 - self.bias) - self.mantissa_bits)
        rounded = _ROUND[self.mode](scaled.detach() / step) * step
        result = rounded.clamp(-self.largest, self.largest)
        if self.overflow is not None:
            result = torch.where(result == rounded, result, rounded * self.overflow)
        return _straight_through(torch.where(result == rounded, scaled, 0.0), result) * self.scale

    def extra_repr(self) -> str:
        return f"mantissa_bits={self.mantissa_bits}, bias={self.bias}, largest={self.largest}, mode={self.mode}"


def _straight_through(x: Tensor, result: Tensor) -> Tensor:
    """The values of `result` with the gradient of `x`."""
    if not x.requires_grad:
        return result
    return result + torch.where(x.isinf(), 0.0, x - x.detach())
