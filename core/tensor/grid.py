"""The set of values that a quantized tensor can take."""

import attrs
import torch
from torch import Tensor

from core._options import fills_new_fields, is_whole, require
from core.errors import UnsupportedError
from core.kernels import ROUNDING, STOCHASTIC, wide_dtype
from core.tensor.kinds import KINDS, Kind
from core.tensor.minifloat import Minifloat


# Not frozen: torch.compile cannot build a frozen attrs object inside `forward`. Treat it as immutable all the same.
@fills_new_fields
@attrs.define(eq=False, kw_only=True, on_setattr=attrs.setters.NO_OP)
class Grid:
    """The values `(code - zero_point) * scale`, and the way in which a real number is given a code.

    Attributes:
        scale: The step: positive, and of a shape that broadcasts against the tensor.
        bits: The width of a code.
        signed: Whether codes can be negative.
        narrow: Whether the lowest signed, or the highest unsigned, code is left out.
        zero_point: The code of zero, in the shape of `scale`. None means 0.
        rounding: `half_even`, `half_up`, `half_away`, `floor`, `ceil`, `to_zero` or, in training, `stochastic`.
        kind: For `int`, `code = clamp(round(x / scale) + zero_point)`. For `binary`, the code is +1 where `x >= 0`,
            else -1. For `float`, the values are `scale` times those of `minifloat`, and a code is a bit pattern.
        shift: Set where low bits are dropped from integers. `x` then lies on the step `scale / 2**shift`, and is first
            rounded to the nearest such step, so that float noise cannot decide a code.
        guessed: Set under `torch.compile` where `bits` would depend on the values of scales. It is then too large.
        minifloat: On a `float` grid, its `name`, `exponent_bits`, `mantissa_bits`, `bias` and `largest` value.
        block: Set where groups share a scale: along each dimension of `scale`, how many neighbours are equal. The last
            group may be short. `compact` keeps one of each.
        dynamic: Set where an activation's scale is found anew at each call: the name of the rule, such as `AbsMax`.
        overflow: `saturate`, or `wrap` to keep the lowest bits of a code that is out of range.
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
    minifloat: Minifloat | None = None
    block: tuple[int, ...] | None = None
    dynamic: str | None = None
    overflow: str = "saturate"

    def __attrs_post_init__(self) -> None:
        require(isinstance(self.scale, Tensor), self, "scale", self.scale, "a tensor")
        require(is_whole(self.bits) and self.bits > 0, self, "bits", self.bits, "a positive whole number")
        holds = self.rounding in ROUNDING or self.rounding == STOCHASTIC
        require(holds, self, "rounding", self.rounding, "a rounding mode of `Int`")
        require(self.kind in KINDS, self, "kind", self.kind, "'int', 'binary' or 'float'")
        if self.kind == "float" or self.minifloat is not None:
            holds = self.kind == "float" and self.minifloat is not None and self.minifloat.bits == self.bits
            require(
                holds, self, "minifloat", self.minifloat, "that of a `Float` spec, with its `bits` and kind='float'"
            )
        if self.overflow != "saturate":
            holds = self.overflow == "wrap" and self.is_uniform and not self.narrow and self.shift is None
            require(holds, self, "overflow", self.overflow, "'saturate' or, on a plain 'int' grid, 'wrap'")
        holds = self.shift is None or (is_whole(self.shift) and self.shift >= 0 and self.is_uniform)
        require(holds, self, "shift", self.shift, "None or, on an 'int' grid, a number of bits")

    @property
    def _kind(self) -> Kind:
        if self.kind not in KINDS:
            raise UnsupportedError(
                f"there is no kind of grid named {self.kind!r}.", "Use 'int', 'binary' or 'float'.", "Grid"
            )
        return KINDS[self.kind]

    @property
    def name(self) -> str:
        """The format, such as `int8`, `uint4`, `e4m3fn` or `binary`."""
        return self._kind.name(self)

    @property
    def is_integer(self) -> bool:
        """Whether each value is `(code - zero_point) * scale`, so that sums and products can run on integers."""
        return self._kind.is_integer

    @property
    def is_uniform(self) -> bool:
        """Whether, beyond that, every code from `min_code` to `max_code` occurs. A binary grid lacks 0."""
        return self._kind.is_uniform

    @property
    def min_code(self) -> int:
        return self._kind.code_range(self)[0]

    @property
    def max_code(self) -> int:
        return self._kind.code_range(self)[1]

    @property
    def step_range(self) -> tuple[float, float]:
        """The least and the greatest result of `steps`, over all channels."""
        low, high = (self.steps(torch.full_like(self.scale, end)) for end in (-torch.inf, torch.inf))
        return float(low.min()), float(high.max())

    @property
    def per_tensor(self) -> bool:
        """Whether one scale serves the whole tensor, at any size."""
        return self.scale.numel() == 1 and self.block is None and self.dynamic is None

    @property
    def power_of_two(self) -> bool:
        """Whether every scale is a power of two."""
        return bool(is_power_of_two(self.scale).all())

    def compact(self, like_scale: Tensor) -> Tensor:
        """Of `scale` or `zero_point`, one entry for each group."""
        return like_scale[tuple(slice(None, None, size) for size in self.block or ())]

    def encode(self, x: Tensor) -> Tensor:
        """The codes, as int64, that quantizing `x` gives."""
        return self._kind.encode(self, x.detach().to(wide_dtype(x.dtype)))

    def steps(self, x: Tensor) -> Tensor:
        """The quantized `x` in units of `scale`: `code - zero_point`, or a minifloat. It is float64 past 24 bits."""
        return self._kind.steps(self, x.detach().to(wide_dtype(x.dtype)))


def is_power_of_two(scale: Tensor) -> Tensor:
    return torch.frexp(scale.detach()).mantissa == 0.5


def snap(x: Tensor, grid: Grid, clip_gradient: bool = True, relu: bool = False) -> Tensor:
    """`x` moved onto `grid`, with straight-through gradients. With `relu`, a ReLU comes first."""
    return grid._kind.snap(grid, x, clip_gradient, relu)


def sum_range(weights: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The least and the greatest sum of products for each output, in float64: the range of its accumulator.

    Args:
        weights: Whole numbers, as from `Grid.steps`, with the outputs along dimension 0.
        low: The least input, in steps of its own grid.
        high: The greatest.
    """
    rows = weights.flatten(1)
    size = torch.linalg.vector_norm(rows.float(), 1, dim=1)
    if not (size < 2**23).all():  # beyond that, float32 sums may round
        size = (rows := rows.double()).abs().sum(1)
    up = (size.double() + rows.sum(1)) / 2
    down = up - size
    return low * up + high * down, high * up + low * down
