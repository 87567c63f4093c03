"""Makes a change to a model happen whole or not at all."""

import contextlib
import copy
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.graph.isolation import eval_mode
from core.nn import QuantLayer
from core.quant import Quantizer

_HINTS = ("_input_shape", "_input_grid", "_core_input_hint")


def quantizers_of(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]


@contextlib.contextmanager
def transaction(model: nn.Module, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Eval mode without gradients. After an error or Ctrl-C, the quantizers and `tensors` are as they were."""
    quantizers = quantizers_of(model)
    if not quantizers:
        remedy = "Pass what `core.quantize` returned, or build it from the layers of `core.nn`."
        raise ConfigError("it has no quantizer to calibrate.", remedy, type(model).__name__)
    states = [copy.deepcopy(quantizer.state_dict()) for quantizer in quantizers]
    values = [(x, x.detach().to("cpu", copy=True)) for x in tensors]
    noting = [module for module in model.modules() if module is model or isinstance(module, QuantLayer)]
    hints = [{name: vars(module)[name] for name in _HINTS if name in vars(module)} for module in noting]
    with eval_mode(model), torch.no_grad():
        try:
            yield
        except BaseException:
            for tensor, value in values:
                tensor.copy_(value)
            for quantizer, state in zip(quantizers, states, strict=True):
                quantizer.load_state_dict(state)
            for module, hint in zip(noting, hints, strict=True):
                for name in _HINTS:
                    vars(module).pop(name, None)
                vars(module).update(hint)
            raise
