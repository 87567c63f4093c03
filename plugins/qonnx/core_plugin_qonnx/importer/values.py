"""The graph under construction. Each value knows the step that gives it, and holds its result for a sample input.

To fuse two steps, a converter builds the fused one on the first one's inputs. Assembly drops what nothing reads.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from core import Grid, QuantTensor
from core.nn import QuantLayer
from core_plugin_qonnx.importer import batches
from core_plugin_qonnx.importer.model import FUNCTIONS, call, plain


@attrs.define(eq=False)
class Value:
    """A tensor or a number of the model.

    Attributes:
        target: A layer, a key of `FUNCTIONS`, a tensor or a number. None for an input.
        batch: None if the value does not depend on the batch, or if it `mixes`.
        mixes: Whether a step up to here holds only for the file's batch size.
    """

    target: Any
    sample: Any
    inputs: tuple["Value", ...] = ()
    options: dict[str, Any] = attrs.Factory(dict)
    batch: batches.Batch | None = None
    mixes: bool = False
    serial: int = attrs.Factory(itertools.count().__next__)

    @property
    def tensor(self) -> Tensor:
        return plain(self.sample).detach()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sample.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def grid(self) -> Grid | None:
        return self.sample.grid if isinstance(self.sample, QuantTensor) else None

    def is_from(self, function: str) -> bool:
        return isinstance(self.target, str) and self.target == function


def stored(content: Tensor | float) -> Value:
    """A parameter, a buffer or a number."""
    return Value(content, content)


def apply(target: nn.Module | str, *inputs: Value, **options: Any) -> Value:
    if isinstance(target, QuantLayer):
        target.return_quant_tensor = True
    function = FUNCTIONS[target] if isinstance(target, str) else target.eval()

    def step(operands: Sequence[Any]) -> Any:
        return call(function, operands, options)

    samples = [x.sample for x in inputs]
    result = Value(target, step(samples), inputs, options, mixes=any(x.mixes for x in inputs))
    if not result.mixes and any(x.batch for x in inputs):
        result.batch = batches.follow(step, samples, [x.batch for x in inputs], result.tensor)
        result.mixes = result.batch is None
    return result


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """`shape` is for the file's batch size."""
    if x.is_from("reshape") or x.is_from("flatten"):
        x = x.inputs[0]
    if tuple(shape) == x.shape:
        return x
    if len(shape) == 2 and x.rank > 2 and shape[0] == x.shape[0] and (x.batch is None or x.batch.axis == 0):
        return apply("flatten", x)
    return apply("reshape", x, shape=tuple(shape) if x.batch is None else x.batch.open_shape(x.shape, shape))


def permute(x: Value, dims: Sequence[int]) -> Value:
    if x.is_from("permute"):
        x, dims = x.inputs[0], [x.options["dims"][dim] for dim in dims]
    return x if list(dims) == sorted(dims) else apply("permute", x, dims=tuple(dims))


def to_last(rank: int) -> tuple[int, ...]:
    """The permutation that puts the channels last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def is_turned(x: Value) -> bool:
    """Whether `x` is another value with its channels moved last. A step that works on that one lets permutes cancel."""
    return x.is_from("permute") and x.rank > 2 and x.options["dims"] == to_last(x.rank)
