"""Makes a change to a model happen whole or not at all."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.graph.foreign import refuse_brevitas
from core.graph.isolation import eval_mode
from core.kernels.precision import exact_products
from core.nn import QuantLayer
from core.nn.gain import ChannelGain
from core.nn.kernel import without_kernels
from core.quant.provisional import quantizers_of
from core.quant.snapshot import Snapshot


@contextlib.contextmanager
def transaction(model: nn.Module, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Eval mode without gradients. After an error or Ctrl-C, the quantizers and `tensors` are as they were."""
    refuse_brevitas(model)
    if not quantizers_of(model):
        remedy = "Pass what `core.quantize` returned, or build it from the layers of `core.nn`."
        raise ConfigError("it has no quantizer to calibrate.", remedy, type(model).__name__)
    with without_kernels(model.modules()), eval_mode(model), torch.no_grad():  # noqa: SIM117
        with snapshot_of(model, tensors).restored_on_failure():
            yield


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """As `transaction`, but the quantizers are always as they were afterwards."""
    with torch.inference_mode(False), transaction(model), exact_products(next(iter(_tensors(model))).device.type):
        before = snapshot_of(model)
        yield
        before.restore()


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers(), torch.empty(0)]


def snapshot_of(model: nn.Module, tensors: Iterable[Tensor] = ()) -> Snapshot:
    """Of the quantizers, the gains and `tensors`."""
    parts = [part for quantizer in quantizers_of(model) for part in quantizer.modules()]
    gains = [module for module in model.modules() if isinstance(module, ChannelGain)]
    # A layer's attributes hold what it last saw, and the model's the shapes that calibration saw.
    noting = [module for module in model.modules() if module is model or isinstance(module, QuantLayer)]
    return Snapshot([*parts, *gains], tensors, noting)
