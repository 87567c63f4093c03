"""The quantized recurrent layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from core._options import strict_options
from core.errors import ConfigError
from core.nn.activation import QuantIdentity
from core.nn.composite import CompositeLayer, QuantProjection
from core.nn.layer import Quant
from core.nn.recurrence import Recurrence
from core.nn.weighted import INT8


class _QuantRecurrent(CompositeLayer, nn.RNNBase):
    """Each layer and direction is a linear layer over all steps, such as `input_l0`, and a loop, such as `cell_l0`."""

    def _quantize(self, arguments: dict[str, Any]) -> None:
        """`arguments` are the constructor's."""
        self.compose()
        self._fill(**{slot: arguments[slot] for slot in ("weight_quant", "bias_quant", "input_quant")})
        if arguments["output_quant"] is not None:
            self.output = QuantIdentity(arguments["output_quant"]).to(self.get_parameter("weight_hh_l0").device)

    def compose(self) -> None:
        for name in (name for names in self._names() for name in names):
            ih, hh, hr = (
                ((f"weight_{part}_{name}", None), (f"bias_{part}_{name}", None)) for part in ("ih", "hh", "hr")
            )
            inner = QuantProjection(self, *hh), QuantProjection(self, *hr) if self.proj_size else None
            self.add_module(f"input_{name}", QuantProjection(self, *ih))
            self.add_module(
                f"cell_{name}", Recurrence(self.mode, name.endswith("reverse"), *inner).train(self.training)
            )

    def _names(self) -> list[list[str]]:
        """For each layer, the endings of its directions' parameters."""
        return [[f"l{layer}", f"l{layer}_reverse"][: 1 + self.bidirectional] for layer in range(self.num_layers)]

    def flatten_parameters(self) -> None:
        """That serves cuDNN's fused kernel, which has no place for a quantizer."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        self._lend()
        if isinstance(input, PackedSequence):
            sizes, order, back = input.batch_sizes.tolist(), input.sorted_indices, input.unsorted_indices
            self._require_input(input.data, (2,))
            first = [x if order is None else x.index_select(1, order) for x in self._first_states(hx, (sizes[0],))]
            data, last = self._layers(input.data, first, sizes)
            output: Any = PackedSequence(data, input.batch_sizes, order, back)
            last = [x if back is None else x.index_select(1, back) for x in last]
        elif self._require_input(input, (2, 3)) == 2:
            output, last = self._layers(input[:, None], [x[:, None] for x in self._first_states(hx, ())], None)
            output, last = output[:, 0], [x[:, 0] for x in last]
        else:
            x = input.transpose(0, 1) if self.batch_first else input
            output, last = self._layers(x, self._first_states(hx, (x.shape[1],)), None)
            output = output.transpose(0, 1) if self.batch_first else output
        return output, tuple(last) if self.mode == "LSTM" else last[0]

    def _layers(self, x: Any, first: list[Tensor], sizes: list[int] | None) -> tuple[Tensor, list[Tensor]]:
        last: list[Any] = []
        for depth, names in enumerate(self._names()):
            x, results = F.dropout(x, self.dropout, self.training) if depth and self.dropout else x, []
            for name in names:
                cell: Any = self.get_submodule(f"cell_{name}")
                gates, states = self.get_submodule(f"input_{name}")(x), [each[len(last)] for each in first]
                steps, h, *others = cell(gates, *states) if sizes is None else cell(gates, *states, sizes=sizes)
                results.append(steps)
                last.append([steps[0 if cell.reverse else -1] if sizes is None else h, *others])
            x = results[0] if len(results) == 1 else torch.cat(results, -1)
        return self.output(x) if "output" in self._modules else x, [
            torch.stack(each) for each in zip(*last, strict=True)
        ]

    def _require_input(self, x: Any, ranks: tuple[int, ...]) -> int:
        """Gives its rank."""
        if x.dim() not in ranks or x.shape[-1] != self.input_size:
            order = "batch, time" if self.batch_first else "time, batch"
            raise ConfigError(f"its input has the shape {tuple(x.shape)}.", f"Pass ({order}, {self.input_size}).", self)
        return int(x.dim())

    def _first_states(self, hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
        if hx is None:
            return []
        states = list(hx) if isinstance(hx, (tuple, list)) else [hx]
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + (self.mode == "LSTM")]
        wanted = [(self.num_layers * (1 + self.bidirectional), *batch, width) for width in widths]
        if (found := [tuple(x.shape) for x in states]) != wanted:
            shapes = [" and ".join(map(str, each)) for each in (found, wanted)]
            raise ConfigError(f"its first state has the shape {shapes[0]}.", f"Pass {shapes[1]}.", self)
        return states


@strict_options
class QuantRNN(_QuantRecurrent, nn.RNN):
    """`nn.RNN` with quantized products, as for `QuantLSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
    ) -> None:
        options: Any = input_size, hidden_size, num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        nn.RNN.__init__(self, *options, device=device, dtype=dtype)
        self._quantize(locals())


@strict_options
class QuantGRU(_QuantRecurrent, nn.GRU):
    """`nn.GRU` with quantized products, as for `QuantLSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
    ) -> None:
        options: Any = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        nn.GRU.__init__(self, *options, device=device, dtype=dtype)
        self._quantize(locals())


@strict_options
class QuantLSTM(_QuantRecurrent, nn.LSTM):
    """`nn.LSTM`, whose products are the linear layers `input_l0`, `cell_l0.hidden` and so on. The gates stay float.

    Args:
        weight_quant, bias_quant, input_quant: Each linear layer gets a quantizer of its own from them. So `input_quant`
            also serves the hidden state, where that enters the next step.
        output_quant: Quantizes the sequence that it returns.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
    ) -> None:
        options: Any = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size
        nn.LSTM.__init__(self, *options, device=device, dtype=dtype)
        self._quantize(locals())
