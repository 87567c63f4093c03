"""The end of the file, where integers become the model's outputs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from core_plugin_finn.layout import channels_first, channels_last
from core_plugin_finn.placeholders import dequantize, total


class Tail(nn.Module):
    """`last(x * gain + offset)`, in the model's shape. What changes nothing is left out.

    FINN builds Mul and Add as float layers, or folds them into a TopK. With `on_host`, the same arithmetic is written
    in operators that FINN leaves in software.
    """

    def __init__(
        self, gain: Tensor, offset: Tensor, shape: torch.Size, last: Callable[[Tensor], Tensor] | None, on_host: bool
    ) -> None:
        super().__init__()
        self.gain = nn.Buffer(gain.float()) if (gain != 1).any() else None
        self.offset = nn.Buffer(offset.float()) if offset.any() else None
        self.shape, self.last, self.on_host = shape, last, on_host

    def forward(self, x: Tensor) -> Tensor:
        if not self.on_host and (self.gain is not None or self.offset is not None):
            x = channels_first(self._in_stream(channels_last(x)))
        x = x if x.shape == self.shape else x.reshape(self.shape)
        x = self._on_host(x) if self.on_host else x
        return x if self.last is None else self.last(x)

    def _in_stream(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * self.gain
        return x if self.offset is None else x + self.offset

    def _on_host(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else dequantize(x.int(), self.gain if len(self.gain) > 1 else self.gain.view(()))
        return x if self.offset is None else total(x, self.offset.view(-1, *[1] * (x.dim() - 2)))
