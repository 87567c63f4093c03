"""Makes a change to a model happen whole or not at all."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.graph.foreign import refuse_brevitas
from core.graph.isolation import eval_mode
from core.nn import QuantLayer
from core.nn.kernel import without_kernels
from core.quant.provisional import quantizers_of
from core.quant.snapshot import Snapshot


@contextlib.contextmanager
def transaction(model: nn.Module, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Eval mode without gradients. After an error or Ctrl-C, the quantizers and `tensors` are as they were."""
    refuse_brevitas(model)
    quantizers = quantizers_of(model)
    if not quantizers:
        remedy = "Pass what `core.quantize` returned, or build it from the layers of `core.nn`."
        raise ConfigError("it has no quantizer to calibrate.", remedy, type(model).__name__)
    # A layer's attributes hold what it last saw, and the model's the shapes that calibration saw.
    parts = [part for quantizer in quantizers for part in quantizer.modules()]
    noting = [module for module in model.modules() if module is model or isinstance(module, QuantLayer)]
    with without_kernels(noting), eval_mode(model), torch.no_grad():  # noqa: SIM117
        with Snapshot(parts, tensors, noting).restored_on_failure():
            yield
