"""What a tensor of the file stands for in the model.

The file holds integers. Scales, biases, batch norms and activations write no node: they gather on a `Stream`, until a
quantizer turns them into thresholds, or an output into one Mul and one Add.

Everything here works on tables, with a column for each channel. A vector with one entry serves all channels.
"""

import functools
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from core_plugin_finn.datatypes import IntType
from core_plugin_finn.layout import as_table, from_table

VECTORS = ("low", "high", "gain", "offset")  # the attributes of a wire that have an entry for each channel
_FAR = 2.0**60  # an affine step's offset vanishes beside its gain times this


def spread(vector: Tensor, copies: int) -> Tensor:
    """Repeats each channel's entry."""
    return (vector if len(vector) == 1 else vector.repeat_interleave(copies)).detach()


def common_step(scales: Sequence[Tensor]) -> Tensor | None:
    """The finest of the scales, if the others are whole multiples of it."""
    finest = functools.reduce(torch.minimum, [scale.abs() for scale in scales])
    is_whole = all(((scale / finest).round() * finest).float().eq(scale.float()).all() for scale in scales)
    return finest if is_whole else None


def _vector(value: Tensor | float) -> Tensor:
    return torch.as_tensor(value).detach().flatten().double()


@attrs.define(eq=False, kw_only=True)
class Wire:
    """A tensor in the file, whose values stand for `value * gain + offset`.

    Attributes:
        low: The least value that each channel can take.
        high: The greatest.
        whole: Whether the values are integers. If not, they are an input of the model, or another plugin's result.
        datatype: The type that a node gives it. FINN works out those of sums by itself.
        binary: Whether it holds only -1 and +1.
        negate_weights: Set while the weights that give it may still change sign, since nothing else reads it.
        reshaped: Whether the last node changed its shape. At an output, the host then does that and all the rest.
    """

    low: Tensor = attrs.field(default=torch.tensor(-(2.0**64)), converter=_vector)
    high: Tensor = attrs.field(default=torch.tensor(2.0**64), converter=_vector)
    gain: Tensor = attrs.field(default=torch.ones(1), converter=_vector)
    offset: Tensor = attrs.field(default=torch.zeros(1), converter=_vector)
    whole: bool = True
    datatype: IntType | None = None
    binary: bool = False
    negate_weights: Callable[[Tensor], None] | None = None
    reshaped: bool = False

    def multiply(self, factor: Tensor) -> None:
        """Takes note that the file multiplies each channel by a whole number."""
        ends = self.low * factor, self.high * factor
        self.low, self.high, self.gain = torch.minimum(*ends), torch.maximum(*ends), self.gain / factor


@attrs.frozen(eq=False, kw_only=True)
class Step:
    """A monotone elementwise operation of the model, in the model's own arithmetic.

    Attributes:
        name: Its layer.
        apply: From a float32 table to another.
        channels: How many columns it tells apart.
        affine: Whether it only multiplies and adds.
        learned: Whether it holds tensors. Training may change those, so their values must not decide what is refused.
        ending: The same on any tensor, if a file may end in it without a quantizer.
    """

    name: str
    apply: Callable[[Tensor], Tensor]
    channels: int
    affine: bool
    learned: bool = False
    ending: Callable[[Tensor], Tensor] | None = None

    def widened(self, copies: int) -> "Step":
        """For tables that have `copies` neighbouring columns for each of its channels."""

        def apply(table: Tensor) -> Tensor:
            images = table.reshape(len(table), -1, copies)
            return from_table(self.apply(as_table(images)), images).flatten(1)

        return (
            self if 1 in (self.channels, copies) else attrs.evolve(self, apply=apply, channels=self.channels * copies)
        )


@attrs.frozen(eq=False)
class Stream:
    """A wire, and the steps that the model has taken since."""

    wire: Wire
    steps: tuple[Step, ...] = ()

    @property
    def channels(self) -> int:
        """1 if all channels are alike by construction, else their number."""
        wire = self.wire
        return max(*map(len, (wire.low, wire.high, wire.gain, wire.offset)), *(step.channels for step in self.steps))

    @property
    def learned(self) -> bool:
        return any(step.learned for step in self.steps)

    def then(self, step: Step) -> "Stream":
        return Stream(self.wire, (*self.steps, step))

    def shared(self) -> "Stream":
        """The same, for a reader that is not the only one."""
        return Stream(attrs.evolve(self.wire, negate_weights=None), self.steps)

    def real(self, table: Tensor) -> Tensor:
        """The model's values for a table of the wire's."""
        table = table.float() * self.wire.gain.float() + self.wire.offset.float()
        for step in self.steps:
            table = step.apply(table)
        return table

    def real_like(self, x: Tensor) -> Tensor:
        """The same for a whole tensor."""
        if not self.wire.whole and not self.steps:
            return x
        return from_table(self.real(as_table(x)), x)

    def ends(self) -> Tensor:
        """A table of two rows: the wire's least and greatest values."""
        return torch.stack([end.expand(self.channels) for end in (self.wire.low, self.wire.high)])

    def affine(self) -> tuple[Tensor, Tensor] | None:
        """The gain and the offset from the wire's values to the model's, if that is all there is between them."""
        gain, offset = self.wire.gain, self.wire.offset
        for step in self.steps:
            if not step.affine:
                return None
            at_zero, far = step.apply(torch.tensor([[0.0], [_FAR]]).repeat(1, step.channels)).double()
            slope = (far - at_zero) / _FAR
            gain, offset = gain * slope, offset * slope + at_zero
        return gain, offset

    def scale(self) -> Tensor | None:
        """The step, if the wire holds the model's values as plain integers."""
        affine = self.affine() if self.wire.whole else None
        has_bias = len(self.wire.offset) > 1
        if affine is None or affine[1].any() or has_bias or self.learned:
            return None
        return affine[0]

    def flattened(self, places: int) -> "Stream":
        """After each channel's `places` have become channels of their own."""
        if places == 1:
            return self

        vectors = {name: spread(getattr(self.wire, name), places) for name in VECTORS}
        steps = tuple(step.widened(places) for step in self.steps)
        return Stream(attrs.evolve(self.wire, negate_weights=None, **vectors), steps)  # type: ignore[arg-type]
