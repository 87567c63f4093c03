"""The loop over time of one layer and direction of a recurrent network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.kernels import wide_dtype
from core.kernels.precision import exact_products
from core.nn.linear import QuantLinear
from core.quant.base import is_watched
from core.tensor.quant_tensor import exact


class Recurrence(nn.Module):
    """It takes the input's share of the gates, as (time, batch, gates), and the first states or None for zeros.

    It gives every step's hidden state, then the last one, and for an LSTM the last cell state. Only what enters a
    product is quantized. A target without a handler for it gets its steps one by one, at the example's length.

    Attributes:
        mode: `RNN_TANH`, `RNN_RELU`, `GRU` or `LSTM`, with torch's order of gates.
        reverse: Whether it starts from the end.
        hidden: Gives the hidden state's share of the gates.
        projection: That of an LSTM with `proj_size`, or None.
    """

    # Set by verification: the hidden states of the file, from which each next step then goes on.
    _guide: Tensor | None = None

    def __init__(self, mode: str, reverse: bool, hidden: QuantLinear, projection: QuantLinear | None) -> None:
        super().__init__()
        self.mode, self.reverse, self.hidden, self.projection = mode, reverse, hidden, projection

    def forward(
        self, gates: Tensor, h: Any = None, c: Any = None, sizes: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """With `sizes`, the gates and the hidden states are packed: each step has that many of the first samples."""
        dtype, gates = gates.dtype, gates.to(wide_dtype(gates.dtype))
        steps, count = (gates.unbind(0), gates.shape[1]) if sizes is None else (gates.split(list(sizes)), sizes[0])
        states = self.first_states(gates, count, h, c)
        products, results = (_prepared(self.hidden), self.projection and _prepared(self.projection)), list(steps)
        with exact_products(gates.device.type):
            for time in reversed(range(len(steps))) if self.reverse else range(len(steps)):
                if sizes is None or sizes[time] == count:
                    new = states = self.step(*products, steps[time], *states)
                else:
                    new = self.step(*products, steps[time], *[x[: sizes[time]] for x in states])
                    states = [torch.cat([part, x[sizes[time] :]]) for part, x in zip(new, states, strict=True)]
                results[time] = new[0]
                states = states if self._guide is None else [self._guide[time], *states[1:]]
        return tuple(x.to(dtype) for x in (torch.stack(results) if sizes is None else torch.cat(results), *states))

    def first_states(self, gates: Tensor, count: int, h: Tensor | None, c: Tensor | None) -> list[Tensor]:
        """For `count` samples: the hidden state and an LSTM's cell state, with zeros for None."""
        given = [(h, self.hidden.in_features), (c, self.hidden.out_features // 4)][: 2 if self.mode == "LSTM" else 1]
        return [gates.new_zeros(count, width) if x is None else x.to(gates.dtype) for x, width in given]

    def step(self, hidden: Any, projection: Any, gates: Tensor, h: Tensor, c: Any = None) -> list[Tensor]:
        """The next states, given functions that compute the two linear layers."""
        if self.mode == "GRU":
            (reset, update, new), shares = gates.chunk(3, 1), hidden(h).chunk(3, 1)
            new = torch.tanh(new + torch.sigmoid(reset + shares[0]) * shares[2])
            return [new + torch.sigmoid(update + shares[1]) * (h - new)]
        total = gates + hidden(h)
        if self.mode != "LSTM":
            return [total.tanh() if self.mode == "RNN_TANH" else total.relu()]
        enter, forget, new, leave = total.chunk(4, 1)
        c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
        h = leave.sigmoid() * c.tanh()
        return [h if projection is None else projection(h), c]

    def extra_repr(self) -> str:
        return f"{self.mode}, reverse={self.reverse}"


def _prepared(layer: QuantLinear) -> Callable[[Tensor], Any]:
    """What the layer computes, with its weight quantized once for all steps if nothing needs more."""
    needs_grid = layer._follows_input or layer.bias_quant is not None or layer.output_quant is not None
    if needs_grid or any(map(is_watched, layer.modules())):
        return lambda x: exact(layer(x))
    weight, bias, quantizer = exact(layer._weight(None)), layer.bias, layer.input_quant
    weight, bias = weight.to(wide_dtype(weight.dtype)), None if bias is None else bias.to(wide_dtype(bias.dtype))

    def call(x: Tensor) -> Tensor:
        values = x if quantizer is None else quantizer._values(x)
        return F.linear(exact(quantizer(x)) if values is None else values, weight, bias)  # type: ignore[misc]

    return call
