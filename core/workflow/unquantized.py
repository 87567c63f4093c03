"""Runs a quantized model in float."""

import contextlib
from collections.abc import Iterator

from torch import nn

from core.graph.inputs import unwrap
from core.nn.bypass import Bypass


@contextlib.contextmanager
def unquantized(model: nn.Module) -> Iterator[None]:
    """Inside this context, no quantizer of `model` rounds or clips, in training or in eval mode.

    The model computes with the float weights that it holds now. After `ptq.optimize` those are already rounded.
    The quantizers keep their state and need no scale. A copy, a checkpoint or a file made inside is quantized as usual.
    """
    with Bypass(unwrap(model)).of_all():
        yield
