"""A handler's input, and the nodes that bring it into the form that the handler needs."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor, nn

from core import Grid, UnsupportedError
from core_plugin_finn.datatypes import IntType
from core_plugin_finn.layout import by_channel, channels_first, channels_last
from core_plugin_finn.placeholders import annotate, mul
from core_plugin_finn.streams import Step, Stream, Wire, spread
from core_plugin_finn.thresholds import MAX_BITS, Thresholding, find_thresholds, probes

EXACT = 2**24  # FINN keeps integers in float32
_QUANTIZE_INPUT = "Put a quantized activation, such as QuantIdentity, before it, or use a layer with an `input_quant`."


class Quantization:
    """A grid, as it applies to tables that have `copies` neighbouring columns for each of its channels."""

    def __init__(self, grid: Grid, rank: int, copies: int = 1) -> None:
        scale = by_channel(grid.scale, rank)
        if scale is None:
            raise UnsupportedError("its scale varies within a channel.", "Use one scale, or one for each channel.")
        self.scale = scale = spread(scale, copies)
        self.zero_point = spread(torch.zeros(1) if grid.zero_point is None else grid.zero_point.flatten(), copies)
        self.grid = attrs.evolve(grid, scale=scale, zero_point=None if grid.zero_point is None else self.zero_point)

    def levels(self, table: Tensor) -> Tensor:
        """`code - zero_point`, which is what the file holds."""
        return self.grid.steps(table)

    def step(self, name: str) -> Step:
        def apply(table: Tensor) -> Tensor:
            return self.levels(table).float() * self.scale

        return Step(name=name, apply=apply, channels=len(self.scale), affine=False)

    def wire(self) -> Wire:
        low, high = (code - self.zero_point for code in (self.grid.min_code, self.grid.max_code))
        datatype = IntType.covering(float(low.min()), float(high.max()))
        return Wire(low=low, high=high, gain=self.scale, datatype=datatype, binary=self.grid.kind == "binary")


class WithIntegers(nn.Module):
    """A Mul or an Add with a whole number for each channel, which FINN builds in integers."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], numbers: Tensor) -> None:
        super().__init__()
        self.function, self.numbers = function, nn.Buffer(numbers.float())
        self.datatype = IntType.covering(float(numbers.min()), float(numbers.max()))

    def forward(self, x: Tensor) -> Tensor:
        return channels_first(self.function(channels_last(x), annotate(self.numbers, finn_datatype=self.datatype.name)))


class Operand(nn.Module):
    """One tensor that a site reads. Each method adds the nodes that it takes, and moves `stream` on.

    Attributes:
        stream: What the tensor stands for, after the nodes so far.
        shape: Its shape in the model.
        grid: The grid that the model's values lie on, if any.
    """

    def __init__(self, stream: Stream, shape: torch.Size, grid: Grid | None) -> None:
        super().__init__()
        self.stream, self.shape, self.grid = stream, shape, grid
        self.nodes = nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.nodes(x)
        return result

    def require_channels(self) -> None:
        if len(self.shape) not in (2, 3, 4) or self.shape[0] != 1:
            cause = f"for one sample, its input has the shape {tuple(self.shape)}, which FINN cannot stream."
            remedy = "Give it (batch, channels), (batch, channels, length) or (batch, channels, height, width)."
            raise UnsupportedError(cause, remedy)

    def to_integers(self) -> None:
        """Makes the wire hold integers, of which the model's values are some function."""
        self.require_channels()
        if self.stream.wire.whole:
            return
        if self.grid is None:
            raise UnsupportedError("its input is not quantized, so FINN would leave it in software.", _QUANTIZE_INPUT)
        self._recover(self.grid)

    def to_multiples(self) -> Tensor:
        """Makes the wire hold the model's values in steps of a scale, and returns that."""
        self.require_channels()
        if self.stream.scale() is None and self.grid is not None:
            self._recover(self.grid)
        scale = self.stream.scale()
        if scale is None:
            steps = self.stream.steps
            after = f" after `{steps[-1].name}`" if steps else " after a bias" if self.stream.wire.whole else ""
            cause = f"its input is not quantized{after}, so FINN would leave it in software."
            raise UnsupportedError(cause, _QUANTIZE_INPUT)
        return scale

    def to_rising(self) -> None:
        """Makes the model's values rise with the wire's, in each channel."""
        at_low, at_high = self.stream.real(self.stream.ends())
        if (at_high < at_low).any():
            self.multiply(torch.where(at_high < at_low, -1.0, 1.0).double())

    def multiply(self, factor: Tensor) -> None:
        """Multiplies each channel of the wire by a whole number. A change of sign goes into the weights if it can."""
        wire = self.stream.wire
        if (factor == 1).all():
            return
        if wire.negate_weights is not None and (factor.abs() == 1).all():
            wire.negate_weights(factor)
        else:
            wire = attrs.evolve(wire, datatype=None, binary=False, negate_weights=None, reshaped=False)
            self.nodes.append(WithIntegers(mul, factor))
            self.stream = Stream(wire, self.stream.steps)
        wire.multiply(factor)
        require_exact(wire)

    def quantize(self, quantization: Quantization) -> None:
        """Makes the wire hold the integers that the model's values are rounded to."""
        self.require_channels()
        result = quantization.wire()
        assert result.datatype is not None
        if self._changes_nothing(quantization):
            self.stream = Stream(attrs.evolve(self.stream.wire, gain=result.gain, offset=0.0, negate_weights=None))
            return
        if result.datatype.bits > MAX_BITS:
            raise UnsupportedError(
                f"its integers need {result.datatype.bits} bits, and FINN's thresholds give {MAX_BITS} at most.",
                f"Use {MAX_BITS} bits or fewer, or {MAX_BITS - 1} with a zero point. A wider quantizer may stand "
                "before another one with only elementwise layers between, or at the input with `integer_input=True`.",
            )
        self.to_rising()
        stream = self.stream
        ends = stream.ends().expand(2, max(stream.channels, len(quantization.scale)))

        def levels(table: Tensor) -> Tensor:
            return quantization.levels(stream.real(table))

        thresholds = find_thresholds(levels, ends, stream.wire.whole, result.datatype, probed=bool(stream.steps))
        self.nodes.append(Thresholding(thresholds, result.datatype, result.binary, stream.wire.whole))
        self.stream = Stream(result)

    def _recover(self, grid: Grid) -> None:
        """The model's values lie on `grid` already, so the nearest code is theirs."""
        self.quantize(Quantization(attrs.evolve(grid, rounding="half_even", shift=None), len(self.shape)))

    def _changes_nothing(self, quantization: Quantization) -> bool:
        stream, wire = self.stream, self.stream.wire
        gain, scale = torch.broadcast_tensors(wire.gain.float(), quantization.scale)
        by_channel = stream.learned or any(step.channels > 1 for step in stream.steps)
        if wire.datatype is None or not torch.equal(gain, scale) or by_channel:
            return False
        if quantization.grid.kind == "binary":  # the zero between -1 and +1 never occurs
            return wire.binary and bool((quantization.levels(stream.real(stream.ends())) == stream.ends()).all())
        return all((quantization.levels(stream.real(table)) == table).all() for table in probes(stream.ends()))


def require_exact(wire: Wire) -> None:
    reach = float(torch.maximum(-wire.low, wire.high).max())
    if wire.whole and reach >= EXACT:
        cause = f"its sums can reach {reach:.0f}, and FINN's float32 tensors hold integers only up to 2^24."
        raise UnsupportedError(cause, "Use fewer bits for its weights or its inputs.")
