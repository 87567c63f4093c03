"""QONNX nodes with their constants, from which the handlers spell out a grid."""

import attrs
import torch
from torch import Tensor, nn

from core import Grid
from core_plugin_qonnx.placeholders import batch_norm, bipolar_quant, float_quant, quant, trunc

MODES = {"half_even": "ROUND", "floor": "FLOOR", "ceil": "CEIL", "to_zero": "DOWN", "half_away": "HALF_UP"}


def _constant(value: Tensor | float) -> nn.Buffer:
    return nn.Buffer(torch.as_tensor(value).detach().float().clone(memory_format=torch.contiguous_format))


def plain_grid(scale: Tensor, low: float, high: float, rounding: str = "half_even") -> Grid:
    """The narrowest grid without a zero point that holds these codes. A signed one has two bits at least."""
    low, high = int(low), max(int(high), 0)
    if low >= 0:
        return Grid(scale=scale, bits=max(high.bit_length(), 1), signed=False, rounding=rounding)
    bits = max(max(high, -low - 1).bit_length() + 1, 2)
    return Grid(scale=scale, bits=bits, narrow=low > -(1 << (bits - 1)), rounding=rounding)


class Quant(nn.Module):
    """One Quant node. Beside a vector of scales, as a bias has, FINN needs a zero point of shape (1,)."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.scale = _constant(grid.scale)
        zero = torch.zeros((1,) if grid.scale.dim() == 1 else ())
        self.zero_point = _constant(zero if grid.zero_point is None else grid.zero_point)
        self.bits = _constant(grid.bits)
        self.signed, self.narrow, self.mode = int(grid.signed), int(grid.narrow), MODES[grid.rounding]

    def forward(self, x: Tensor) -> Tensor:
        operands = self.scale, self.zero_point, self.bits
        return quant(x, *operands, signed=self.signed, narrow=self.narrow, rounding_mode=self.mode)


class FloatQuant(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        form = grid.minifloat
        assert form is not None
        self.scale, self.bias, self.largest = _constant(grid.scale), _constant(form.bias), _constant(form.largest)
        self.exponent_bits, self.mantissa_bits = _constant(form.exponent_bits), _constant(form.mantissa_bits)
        self.mode = MODES[grid.rounding]

    def forward(self, x: Tensor) -> Tensor:
        form = self.exponent_bits, self.mantissa_bits, self.bias, self.largest
        return float_quant(x, self.scale, *form, rounding_mode=self.mode)


class BipolarQuant(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = _constant(scale)

    def forward(self, x: Tensor) -> Tensor:
        return bipolar_quant(x, self.scale)


class Trunc(nn.Module):
    """Takes `count` times the values of the model, and gives the grid's codes in the steps of its input."""

    def __init__(self, grid: Grid, count: int) -> None:
        super().__init__()
        shift = grid.shift or 0
        self.scale, self.zero_point = _constant(grid.scale * count / 2.0**shift), _constant(0)
        self.in_bits, self.out_bits = _constant(grid.bits + shift), _constant(grid.bits)

    def forward(self, x: Tensor) -> Tensor:
        return trunc(x, self.scale, self.zero_point, self.in_bits, self.out_bits)


class Add(nn.Module):
    def __init__(self, term: Tensor) -> None:
        super().__init__()
        self.term = _constant(term)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.term


class Mul(nn.Module):
    def __init__(self, factor: Tensor) -> None:
        super().__init__()
        self.factor = _constant(factor)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class ByChannel(nn.Module):
    """`x * gain + offset` as a batch norm. hls4ml takes no other form of constants for an image's channels."""

    def __init__(self, gain: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.gain, self.offset = map(_constant, torch.broadcast_tensors(gain.flatten(), offset.flatten()))
        self.mean, self.variance = _constant(torch.zeros(len(self.gain))), _constant(torch.ones(len(self.gain)))

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm(x, self.gain, self.offset, self.mean, self.variance, epsilon=0.0)


class Stored(nn.Module):
    """A weight or a bias. On a grid it is stored already quantized, behind a node of its own that names the grid."""

    def __init__(self, values: Tensor, grid: Grid | None = None) -> None:
        super().__init__()
        self.values = _constant(values)
        self.node: nn.Module = nn.Identity()
        if grid is not None:
            node = FloatQuant if grid.kind == "float" else Quant
            self.node = (
                BipolarQuant(grid.scale) if grid.kind == "binary" else node(attrs.evolve(grid, rounding="half_even"))
            )

    def forward(self) -> Tensor:
        result: Tensor = self.node(self.values)
        return result


def rounding_nodes(grid: Grid) -> list[nn.Module]:
    """Rounds and clamps to an integer grid without a zero point.

    QONNX has no mode that sends ties up. Flooring to half steps and adding a quarter step leaves no tie to decide.
    qonnx sends ties away from zero by adding 0.5, which itself rounds, unless the value is on half steps already.
    """
    if grid.rounding not in ("half_up", "half_away"):
        return [Quant(grid)]
    halves = Grid(scale=grid.scale / 2, bits=grid.bits + 1, signed=grid.signed, rounding="floor")
    if grid.rounding == "half_away":
        return [Quant(attrs.evolve(halves, rounding="to_zero")), Quant(grid)]
    return [Quant(halves), Add(grid.scale / 4), Quant(attrs.evolve(grid, rounding="half_even"))]
