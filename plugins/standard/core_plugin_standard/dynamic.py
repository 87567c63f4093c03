"""Activations whose scales are found at run time, and the integer kernel for those with a scale for each token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core.backend import placeholder
from core_plugin_standard.placeholders import (
    MARKS,
    as_rows,
    gemm,
    integer_matmul,
    largest_of_row,
    magnitude,
    maximum,
    quantize_linear,
    to_float,
)
from core_plugin_standard.storage import Constant

_LEAST_SCALE = 2.0**-60


@placeholder(f"{MARKS}::Unrounded")
def unrounded(x: Tensor) -> Tensor:
    """Gives a name to the values that a kernel will round itself."""
    return x.clone()


def is_plain(grid: Grid) -> bool:
    """Whether it is a dynamic grid that an integer kernel can take."""
    if grid.zero_point is not None:
        return grid.dynamic == "MinMax" and (grid.min_code, grid.max_code) == (0, 255) and grid.block is None
    return grid.dynamic == "AbsMax" and grid.bits <= 8


def token_start(grid: Grid, shape: torch.Size) -> int:
    """The first of the dimensions that share a scale."""
    sharing = (dim for dim, size in enumerate(shape) if size > 1 and grid.scale.shape[dim:].numel() == 1)
    return next(sharing, len(shape) - 1)


class DynamicRounding(nn.Module):
    """The quantizer in float operators. For 8 bits in groups, it has the arithmetic of MatMulNBits."""

    def __init__(self, grid: Grid, shape: torch.Size) -> None:
        super().__init__()
        rule = "AbsMax" if grid.zero_point is None else "MinMax"
        if not grid.is_uniform or grid.dynamic != rule or grid.rounding != "half_even":
            cause = (
                "ONNX Runtime finds only the scales of integers at run time, from their extremes, and rounds to even."
            )
            raise UnsupportedError(cause, "Use `Int(8, dynamic=True)`, with or without `group_size`.")
        if grid.block is not None and max(grid.block[:-1], default=1) > 1:
            raise UnsupportedError("its dynamic groups do not run along the last dimension.", "Leave out `group_size`.")
        self.size = None if grid.block is None else grid.block[-1]
        self.dims = list(range(token_start(grid, shape) - len(shape), 0)) if self.size is None else [-1]
        self.low, self.high, self.is_symmetric = float(grid.min_code), float(grid.max_code), grid.zero_point is None

    def forward(self, x: Tensor) -> Tensor:
        if self.size is None:
            return self._rounded(x)
        groups = F.pad(x, (0, -x.shape[-1] % self.size)).unflatten(-1, (-1, self.size))
        return self._rounded(groups).flatten(-2)[..., : x.shape[-1]]

    def _rounded(self, x: Tensor) -> Tensor:
        if self.is_symmetric:
            largest = x.abs().amax(self.dims, keepdim=True)
            scale = (largest / self.high).clamp(min=_LEAST_SCALE)
            if self.size is None or self.high != 127:
                return (x / scale).round().clamp(self.low, self.high) * scale
            return (x * (x.new_full((), self.high) / largest.clamp(min=self.high * _LEAST_SCALE))).round() * scale
        low, high = x.amin(self.dims, keepdim=True).clamp(max=0), x.amax(self.dims, keepdim=True).clamp(min=0)
        scale = (high / (self.high - self.low) - low / (self.high - self.low)).clamp(min=_LEAST_SCALE)
        zero_point = (self.low - low / scale).round().clamp(self.low, self.high)
        return (((x / scale).round() + zero_point).clamp(self.low, self.high) - zero_point) * scale


class TokenProduct(nn.Module):
    """Rounds each row of its input on its own scale, and multiplies in integers. DynamicQuantizeLinear cannot."""

    def __init__(self, grid: Grid, weight: Constant) -> None:
        super().__init__()
        self.codes, self.scale = nn.Buffer(weight.codes.T.contiguous()), nn.Buffer(weight.scale)
        self.weight_zero = nn.Buffer(weight.zero_point) if weight.zero_point.any() else None
        self.one, self.high, self.least = (nn.Buffer(torch.tensor(float(x))) for x in (1, grid.max_code, _LEAST_SCALE))
        self.axis, self.zero = (
            nn.Buffer(torch.tensor([-1])),
            nn.Buffer(torch.tensor(128 * grid.signed, dtype=torch.uint8)),
        )

    def forward(self, x: Tensor) -> Tensor:
        scale = maximum(largest_of_row(magnitude(x), self.axis) / self.high, self.least)
        codes = quantize_linear(x / scale, self.one, self.zero)
        return integer_matmul(codes, self.codes, self.one, self.scale, self.zero, self.weight_zero) * scale


class ShiftedTokenProduct(TokenProduct):
    """The same with a zero point for each row. The kernel takes only one, so a Gemm subtracts their share."""

    def __init__(self, grid: Grid, weight: Constant) -> None:
        super().__init__(grid, weight)
        sums = weight.codes.double().sum(1) - weight.zero_point.double() * weight.codes.shape[1]
        self.shares = nn.Buffer((-sums * weight.scale).float()[None])

    def forward(self, x: Tensor) -> Tensor:
        rows = as_rows(x)
        below, above = -rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=255 * _LEAST_SCALE)
        scale = above / self.high + below / self.high
        zero_point = quantize_linear(below, scale, axis=0)
        codes = quantize_linear(rows, scale, zero_point, axis=0)
        sums = integer_matmul(codes, self.codes, self.one, self.scale, self.zero, self.weight_zero)
        y = gemm(to_float(zero_point)[:, None], self.shares, sums, transB=0) * scale[:, None]
        return y.reshape(*x.shape[:-1], y.shape[-1])
