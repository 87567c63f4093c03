"""How quantized tensors are held in the file.

Activations are uint8, signed ones with zero point 128: ONNX Runtime fuses int8 ones only in some graphs. Weights are
int8, which has the quickest kernels. But x86 without VNNI adds each two neighbouring products of uint8 x int8 in 16
bits, so weights for which that could saturate are uint8.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid
from core_plugin_standard.placeholders import clip, dequantize_linear, quantize_linear

INT32 = torch.iinfo(torch.int32)
PAIR_LIMIT = 128


def fits_uint8(grid: Grid | None) -> bool:
    """Whether an activation on this grid can be an integer kernel's operand."""
    return grid is not None and grid.bits <= 8 and grid.per_tensor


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


def _largest_pair(steps: Tensor) -> int:
    """The kernels read each output's weights in the order (kernel, input channel)."""
    rows = steps.movedim(1, -1).flatten(1)
    return int(F.pad(rows, (0, rows.shape[1] % 2)).view(len(rows), -1, 2).sum(2).abs().max())


def stored_weight(
    weight: Tensor, grid: Grid, allow_bytes: bool, axis: int = 0, pairs: bool = False
) -> Constant | Floats:
    """The narrowest safe form.

    Without `allow_bytes` it is none that ONNX Runtime would make an integer kernel of. `pairs` says whether the layer's
    kernel adds its products in pairs.
    """
    steps = grid.steps(weight)
    low, high = int(steps.min()), int(steps.max())
    by_output = grid.per_tensor or grid.scale.shape == tuple(
        size if dim == axis else 1 for dim, size in enumerate(weight.shape)
    )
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
