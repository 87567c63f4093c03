"""Recurrent layers on inputs without data. One step tells the shapes, where thousands would take minutes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from core._torch import private
from core.nn.recurrence import Recurrence

LOOP_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_PADDED_FORM = 9  # their number of arguments, of which the last is `batch_first`


def shortened(owner: Any, call: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """`call`, or a quick stand-in if `owner`, a layer or a function, loops over an input without data."""
    is_layer = isinstance(owner, nn.RNNBase | Recurrence)
    if not (is_layer or (owner in LOOP_FUNCTIONS and len(args) == _PADDED_FORM)):
        return call
    if not args or not isinstance(args[0], private("FakeTensor") or ()):
        return call
    time = int((getattr(owner, "batch_first", False) if is_layer else args[-1]) and args[0].dim() == 3)

    def one_step(x: Tensor, /, *others: Any, **kwargs: Any) -> Any:
        first, *states = call(x.narrow(time, 0, 1), *others, **kwargs)
        return first.repeat_interleave(x.shape[time], time), *states

    return one_step
