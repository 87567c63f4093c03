"""The end of the file, where integers become the model's outputs."""

import json
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from core_plugin_finn.layout import channels_first, channels_last
from core_plugin_finn.placeholders import dequantize, total

Place = Literal["hardware", "host", "outside"]


class Tail(nn.Module):
    """`last(x * gain + offset)`, where `x` has been given `shape`. What changes nothing is left out.

    Attributes:
        place: Where the scaling is done. FINN builds Mul and Add as float layers. For the "host", the same arithmetic
            is written in operators that FINN leaves in software, behind a Cast that marks the hardware's end.
            "outside" leaves it out of the file, and comes after `last`, which may only move values.
    """

    def __init__(
        self, gain: Tensor, offset: Tensor, shape: torch.Size, last: Callable[[Tensor], Any] | None, place: Place
    ) -> None:
        super().__init__()
        self.gain = nn.Buffer(gain.float()) if place == "host" or (gain != 1).any() else None
        self.offset = nn.Buffer(offset.float()) if offset.any() else None
        self.shape, self.last, self.place = shape, last, place

    def forward(self, x: Tensor) -> Any:
        if self.place == "hardware" and (self.gain is not None or self.offset is not None):
            x = channels_first(self._in_stream(channels_last(x)))
        x = x if x.shape == self.shape else x.reshape(self.shape)
        x = self.scaled(x) if self.place == "host" else x
        x = x if self.last is None else self.last(x)
        return self.scaled(x) if self.place == "outside" and not torch.onnx.is_in_onnx_export() else x

    def scaled(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else dequantize(x.int(), self.gain if len(self.gain) > 1 else self.gain.view(()))
        return x if self.offset is None else total(x, self.offset.view(-1, *[1] * (x.dim() - 2)))

    def describe(self) -> str:
        """For the file's metadata."""
        scale = [1.0] if self.gain is None else self.gain.tolist()
        return json.dumps({"scale": scale, "offset": [0.0] if self.offset is None else self.offset.tolist()})

    def _in_stream(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * self.gain
        return x if self.offset is None else x + self.offset
