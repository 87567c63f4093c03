"""Layers that join several tensors. One `input_quant` serves all inputs, which puts them on one grid."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from core._options import is_whole, require, strict_options
from core.errors import ConfigError
from core.nn.kernel import as_the_kernel
from core.nn.layer import Quant, QuantLayer, Value, layer_options
from core.quant.format import Role
from core.tensor.quant_tensor import exact


class _MergeLayer(QuantLayer):
    """The subclass's `forward` does the joining, and `compute` gets the joined tensor."""

    def compute(self, x: Value) -> Value:
        return x

    def _finish(self, joined: Value, inputs: Sequence[Value]) -> Value:
        return self._leave(self.compute(joined), functools.reduce(torch.promote_types, [x.dtype for x in inputs]))


@strict_options
class QuantEltwiseAdd(_MergeLayer):
    """`input + other`."""

    def __init__(
        self,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        super().__init__(**layer_options(locals()))

    def forward(self, input: Value, other: Value | None = None) -> Value:
        if other is None:
            raise ConfigError("it takes two tensors.", "Call it as `layer(a, b)`.", self)
        b, a = self._enter(other), self._enter(input)
        if self.input_quant is not None:
            # In one call, so that both get the same scale while it still moves.
            shape = torch.broadcast_shapes(a.shape, b.shape)
            both = self.input_quant(torch.cat([exact(x).expand(shape or (1,)) for x in (a, b)]))
            count = both.shape[0] // 2
            a, b = both[:count].view(shape), both[count:].view(shape)
        total = as_the_kernel(self, lambda kernel: kernel.add(self, a, b), lambda: a + b, a)
        return self._finish(total, [input, other])


class QuantProduct(_MergeLayer):
    """`input * other`. A recipe with `integer_joins` puts it in for a gate's product, so that it can be a kernel."""

    def forward(self, input: Value, other: Value) -> Value:  # type: ignore[override]
        b, a = self._enter(other), self._enter(input)
        a = a if self.input_quant is None else self.input_quant(a)
        product = as_the_kernel(self, lambda kernel: kernel.multiply(self, a, b), lambda: exact(a) * exact(b), a)
        return self._finish(product, [input, other])


@strict_options
class QuantCat(_MergeLayer):
    """`torch.cat(tensors, dim)`. A `dim` given to `forward` overrides the constructor's.

    `channels` is the output's, and serves `output_quant`. The shared `input_quant` has one scale.
    """

    def __init__(
        self,
        dim: int = 1,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        require(is_whole(dim), self, "dim", dim, "a whole number")
        super().__init__(**layer_options(locals()))
        self.dim = dim

    def forward(self, tensors: Sequence[Value], dim: int | None = None) -> Value:  # type: ignore[override]
        if not isinstance(tensors, (list, tuple)) or not tensors:
            raise ConfigError("it takes a list of tensors.", "Call it as `layer([a, b])`.", self)
        parts: list[Any] = [self._enter(x) for x in tensors]
        joined = torch.cat(parts, self.dim if dim is None else dim)
        return self._finish(joined if self.input_quant is None else self.input_quant(joined), tensors)

    def _role(self, slot: str) -> Role:
        if slot == "input_quant":
            return Role(name="QuantCat.input_quant", per_channel_remedy="Use `output_quant`, with `channels=`.")
        return super()._role(slot)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
