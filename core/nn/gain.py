"""A place for the factors of equalization, where no layer can take them. Pickled models name this class."""

from typing import Any

import torch
from torch import Tensor, nn

from core.quant import loading

SUFFIX = "_gain"


class ChannelGain(nn.Module):
    """Multiplies each feature by a constant, whose inverse the linear layers after it hold in their weights.

    Until `ptq` sets `gain`, it does nothing, and is in no checkpoint and no file. It is named after the first of those
    layers, with `SUFFIX`.
    """

    gain: Tensor | None

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("gain", None)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.gain is None else x * self.gain

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The gain comes and goes with the weights that it belongs to."""
        load = loading.running_load()
        if prefix + "gain" in state_dict and self.gain is None:
            like = state_dict[prefix + "gain"] if load is None else next(load.model.parameters())
            self.gain = torch.ones(self.features, dtype=like.dtype, device=like.device)
        elif prefix + "gain" not in state_dict and load and f"{prefix.rpartition(SUFFIX)[0]}.weight" in load.state:
            self.gain = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
