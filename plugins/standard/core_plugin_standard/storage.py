"""How quantized tensors are held in the file.

Activations are uint8, signed ones with zero point 128: ONNX Runtime fuses int8 ones only in some graphs. Weights are
int8, which has the quickest kernels. But x86 without VNNI adds each two neighbouring products of uint8 x int8 in 16
bits, so weights for which that could saturate are uint8.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, QuantTensor, UnsupportedError
from core_plugin_standard.placeholders import (
    clip,
    dequantize_linear,
    gather,
    multiply,
    quantize_linear,
    subtract,
    to_float,
)

INT32 = torch.iinfo(torch.int32)
PAIR_LIMIT = 128
GRID_KINDS = ("int", "binary", "float", "grouped", "dynamic")
_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")


def fits_uint8(grid: Grid | None) -> bool:
    """Whether an activation on this grid can be an integer kernel's operand."""
    return grid is not None and grid.is_integer and grid.bits <= 8 and grid.per_tensor


def stored_zero_point(grid: Grid) -> Tensor:
    """That of an activation's uint8 codes."""
    return (torch.zeros_like(grid.scale) if grid.zero_point is None else grid.zero_point) + 128 * grid.signed


def _half_up(x: Tensor) -> Tensor:
    below = torch.floor(x)
    return below + (x - below >= 0.5).float()


_ROUNDING: dict[str, Callable[[Tensor], Tensor]] = {
    "half_even": torch.round,
    "half_up": _half_up,
    "half_away": lambda x: torch.sign(x) * _half_up(x.abs()),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "to_zero": lambda x: torch.sign(x) * torch.floor(x.abs()),
}


class Codes(nn.Module):
    """QuantizeLinear to uint8, then DequantizeLinear. With `narrows`, an integer Clip between them keeps the range."""

    def __init__(self, grid: Grid, narrows: bool) -> None:
        super().__init__()
        offset = 128 if grid.signed else 0
        zero_point = int(stored_zero_point(grid))
        low, high = grid.min_code + offset, grid.max_code + offset
        self.clips = narrows and (low, high) != (0, 255)
        self.scale = nn.Buffer(grid.scale.detach().reshape(()).clone())
        self.zero_point, self.low, self.high = (
            nn.Buffer(torch.tensor(code, dtype=torch.uint8)) for code in (zero_point, low, high)
        )

    def forward(self, x: Tensor) -> Tensor:
        codes = quantize_linear(x, self.scale, self.zero_point)
        if self.clips:
            codes = clip(codes, self.low, self.high)
        return dequantize_linear(codes, self.scale, self.zero_point)


def float8_type(grid: Grid) -> torch.dtype:
    if grid.name not in _FLOAT8 or grid.block is not None or grid.dynamic is not None:
        found = grid.name + (" in groups" if grid.block else " with dynamic scales" if grid.dynamic else "")
        remedy = "Use `Float('e4m3fn')` or `Int`. The target 'qonnx' takes any minifloat without groups."
        raise UnsupportedError(f"ONNX Runtime has no Q/DQ for {found}.", remedy)
    dtype: torch.dtype = getattr(torch, f"float8_{grid.name}")
    return dtype


class Float8(nn.Module):
    """QuantizeLinear to an 8-bit float, then DequantizeLinear."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.zero_point = nn.Buffer(torch.zeros((), dtype=float8_type(grid)))
        if not grid.per_tensor or grid.rounding != "half_even":
            cause = "an activation's Q/DQ in FP8 has one scale, and rounds to the nearest even code."
            raise UnsupportedError(cause, "Use `per_channel=False` and `rounding='half_even'`.")
        self.scale = nn.Buffer(grid.scale.detach().reshape(()).clone())

    def forward(self, x: Tensor) -> Tensor:
        return dequantize_linear(quantize_linear(x, self.scale, self.zero_point), self.scale, self.zero_point)


class Spelled(nn.Module):
    """A quantizer that QuantizeLinear cannot express, written out exactly in float operators."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        zero_point = torch.zeros(()) if grid.zero_point is None else grid.zero_point
        self.kind, self.rounding, self.shift = grid.kind, grid.rounding, grid.shift
        self.scale = nn.Buffer(grid.scale.detach().clone())
        self.low = nn.Buffer(float(grid.min_code) - zero_point)
        self.high = nn.Buffer(float(grid.max_code) - zero_point)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "binary":
            return torch.where(x >= 0, self.scale, -self.scale)
        steps = x / self.scale
        if self.shift is not None:
            steps = torch.round(steps * 2.0**self.shift) / 2.0**self.shift
        return torch.minimum(torch.maximum(_ROUNDING[self.rounding](steps), self.low), self.high) * self.scale


class Constant(nn.Module):
    """A weight or a bias: integers behind DequantizeLinear, with one scale or one for each entry along `axis`."""

    def __init__(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor | int, dtype: torch.dtype, axis: int = 0
    ) -> None:
        super().__init__()
        self.axis = axis
        shape = () if scale.numel() == 1 else (-1,)
        self.codes = nn.Buffer(codes.to(dtype).contiguous())
        self.scale = nn.Buffer(scale.detach().reshape(shape).clone())
        self.zero_point = nn.Buffer((torch.zeros_like(scale) + zero_point).reshape(shape).to(dtype))

    def forward(self) -> Tensor:
        return dequantize_linear(self.codes, self.scale, self.zero_point, axis=self.axis if self.scale.dim() else None)


class Floats(nn.Module):
    """A weight or a bias held as its real values."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Buffer(values.detach().clone(memory_format=torch.contiguous_format))

    def forward(self) -> Tensor:
        return self.values


class Scaled(nn.Module):
    """Integers, a Cast and a Mul. ONNX Runtime works those out when it loads the file, but DequantizeLinear each time.

    Given `rows`, it looks those up first, and the table stays in integers.
    """

    def __init__(self, weight: QuantTensor) -> None:
        super().__init__()
        grid, self.size = weight.grid, max(weight.grid.block or (1,))
        dtype = float8_type(grid) if grid.kind == "float" else _narrowest(grid.min_code, grid.max_code)
        codes = grid.steps(weight.value) if grid.kind == "float" else weight.codes()
        scale, zero_point = (grid.compact(x.detach()) for x in (weight.scale, weight.zero_point))
        if grid.block is not None and self.size > 1:  # each group becomes a dimension of its own, at its full size
            axis = grid.block.index(self.size)
            self.axis, self.length = axis - weight.dim(), weight.shape[axis]
            filling = codes.index_select(axis, torch.full((-self.length % self.size,), self.length - 1))
            codes = torch.cat([codes, filling], axis).unflatten(axis, (-1, self.size))
            scale, zero_point = scale.unsqueeze(axis + 1), zero_point.unsqueeze(axis + 1)
        self.codes, self.scale = nn.Buffer(codes.to(dtype).contiguous()), nn.Buffer(scale.contiguous().clone())
        self.zero_point = None if grid.zero_point is None else nn.Buffer(zero_point.to(dtype).contiguous())

    def forward(self, rows: Tensor | None = None) -> Tensor:
        def of_rows(x: Tensor) -> Tensor:
            return x if rows is None or x.dim() < 2 or len(x) != len(self.codes) else gather(x, rows, axis=0)

        steps = to_float(of_rows(self.codes))
        steps = steps if self.zero_point is None else subtract(steps, to_float(of_rows(self.zero_point)))
        values = multiply(steps, of_rows(self.scale))
        if self.size == 1:
            return values
        values = values.flatten(self.axis - 1, self.axis)
        return values.narrow(self.axis, 0, self.length) if self.length % self.size else values


Stored = Constant | Floats | Scaled


def _narrowest(low: int, high: int) -> torch.dtype:
    types = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
    return next(dtype for dtype in types if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def is_by_output(grid: Grid, weight: Tensor, axis: int = 0) -> bool:
    """Whether it has one scale, or one for each entry along `axis`."""
    shape = tuple(size if dim == axis else 1 for dim, size in enumerate(weight.shape))
    return grid.per_tensor or (grid.block is None and grid.scale.shape == shape)


def _largest_pair(steps: Tensor) -> int:
    """The kernels read each output's weights in the order (kernel, input channel)."""
    rows = steps.movedim(1, -1).flatten(1)
    return int(F.pad(rows, (0, rows.shape[1] % 2)).view(len(rows), -1, 2).sum(2).abs().max())


def stored_weight(weight: Tensor, grid: Grid, allow_bytes: bool, axis: int = 0, pairs: bool = False) -> Stored:
    """The narrowest safe form.

    Without `allow_bytes` it is none that ONNX Runtime would make an integer kernel of. `pairs` says whether the layer's
    kernel adds its products in pairs.
    """
    steps = grid.steps(weight)
    low, high, by_output = int(steps.min()), int(steps.max()), is_by_output(grid, weight, axis)
    if grid.kind == "float" and by_output:
        return Constant(steps, grid.scale, 0, float8_type(grid), axis)
    if grid.kind == "float" or grid.block is not None:
        return Scaled(QuantTensor(steps.float() * grid.scale, grid))
    if not by_output or low < INT32.min or high > INT32.max:
        return Floats(steps.float() * grid.scale)
    if grid.bits > 8 or not allow_bytes:
        return Constant(steps, grid.scale, 0, torch.int32, axis)
    if low >= -128 and high <= 127 and not (pairs and _largest_pair(steps) > PAIR_LIMIT):
        return Constant(steps, grid.scale, 0, torch.int8, axis)
    if low >= -128 and high <= 127:
        return Constant(steps + 128, grid.scale, 128, torch.uint8, axis)
    zero_point = (128 if grid.signed else 0) + (0 if grid.zero_point is None else grid.zero_point.long())
    return Constant(steps + zero_point, grid.scale, zero_point, torch.uint8, axis)
