"""The set of values that a quantized tensor can take."""

from typing import Any

import attrs
import torch
from torch import Tensor

from core._options import is_whole, require
from core.function import round_ste
from core.kernels import ROUNDING, fake_binarize, fake_quantize, wide_dtype


# Not frozen: torch.compile cannot build a frozen attrs object inside `forward`. Treat it as immutable all the same.
@attrs.define(eq=False, kw_only=True, on_setattr=attrs.setters.NO_OP)
class Grid:
    """The values `(code - zero_point) * scale`, and the way in which a real number is given a code.

    Attributes:
        scale: The step: positive, and of a shape that broadcasts against the tensor.
        bits: The width of a code.
        signed: Whether codes can be negative.
        narrow: Whether the lowest signed, or the highest unsigned, code is left out.
        zero_point: The code of zero, in the shape of `scale`. None means 0.
        rounding: `half_even`, `half_up`, `half_away`, `floor`, `ceil` or `to_zero`.
        kind: For `int`, `code = clamp(round(x / scale) + zero_point)`. For `binary`, the code is +1 where `x >= 0`,
            else -1.
        shift: Set where low bits are dropped from integers. `x` then lies on the step `scale / 2**shift`, and is first
            rounded to the nearest such step, so that float noise cannot decide a code.
        guessed: Set under `torch.compile` where `bits` would depend on the values of scales. It is then too large.
    """

    scale: Tensor
    bits: int
    signed: bool = True
    narrow: bool = False
    zero_point: Tensor | None = None
    rounding: str = "half_even"
    kind: str = "int"
    shift: int | None = None
    guessed: bool = False

    def __attrs_post_init__(self) -> None:
        require(isinstance(self.scale, Tensor), self, "scale", self.scale, "a tensor")
        require(is_whole(self.bits) and self.bits > 0, self, "bits", self.bits, "a positive whole number")
        require(self.rounding in ROUNDING, self, "rounding", self.rounding, "a rounding mode of `Int`")
        require(self.kind in ("int", "binary"), self, "kind", self.kind, "'int' or 'binary'")
        holds = self.shift is None or (is_whole(self.shift) and self.shift >= 0 and self.kind == "int")
        require(holds, self, "shift", self.shift, "None or, on an 'int' grid, a number of bits")

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled model holds grids. A field that one of them lacks takes its default."""
        for field in attrs.fields(Grid):
            setattr(self, field.name, state.get(field.name, field.default))

    @property
    def min_code(self) -> int:
        if self.kind == "binary":
            return -1
        return int(self.narrow) - self._half_range if self.signed else 0

    @property
    def max_code(self) -> int:
        if self.kind == "binary":
            return 1
        return self._half_range - 1 if self.signed else 2 * self._half_range - 1 - int(self.narrow)

    @property
    def _half_range(self) -> int:
        half: int = 2 ** (self.bits - 1)  # torch 2.9 cannot compile a shift by a width that varies
        return half

    @property
    def per_tensor(self) -> bool:
        """Whether one scale serves the whole tensor."""
        return self.scale.numel() == 1

    @property
    def power_of_two(self) -> bool:
        """Whether every scale is a power of two."""
        return bool(is_power_of_two(self.scale).all())

    def encode(self, x: Tensor) -> Tensor:
        """The codes, as int64, that quantizing `x` gives."""
        x = x.detach().to(wide_dtype(x.dtype))
        if self.kind == "binary":
            return torch.where(x >= 0, 1, -1)
        return saturate(self, ROUNDING[self.rounding](_in_steps(x, self)))


def is_power_of_two(scale: Tensor) -> Tensor:
    return torch.frexp(scale.detach()).mantissa == 0.5


def saturate(grid: Grid, steps: Tensor) -> Tensor:
    """The codes of whole numbers of steps from zero. In float64, because float32 cannot hold a bound of 32 bits."""
    codes = steps.double() if grid.zero_point is None else steps.double() + grid.zero_point
    return codes.clamp(float(grid.min_code), float(grid.max_code)).long()


def snap(x: Tensor, grid: Grid, clip_gradient: bool = True, relu: bool = False) -> Tensor:
    """`x` moved onto `grid`, with straight-through gradients. With `relu`, a ReLU comes first."""
    if relu and (grid.kind == "binary" or grid.shift is not None or not clip_gradient):
        x, relu = x.relu(), False
    if grid.kind == "binary":
        return fake_binarize(x, grid.scale, clip_gradient)
    options = grid.zero_point, grid.min_code, grid.max_code, grid.rounding, clip_gradient, relu
    if grid.shift is None:
        return fake_quantize(x, grid.scale, *options)
    # The scale is the input's, and the input already carries its gradient.
    return fake_quantize(_in_steps(x, grid), x.new_ones(()), *options) * grid.scale.detach()


def _in_steps(x: Tensor, grid: Grid) -> Tensor:
    steps = x / grid.scale.detach()
    return steps if grid.shift is None else round_ste(steps * 2.0**grid.shift) / 2.0**grid.shift
