"""A last layer whose weights are fixed signs (Hoffer, Hubara and Soudry, "Fix your classifier", 2018)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core._options import is_whole, require, strict_options
from core.errors import CheckpointError, ConfigError
from core.kernels.precision import exact_products
from core.nn.layer import Quant, QuantLayer, Value
from core.nn.linear import QuantLinear
from core.quant import Binary, Fixed
from core.quant.format import Role
from core.quant.loading import is_readable
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact


@strict_options
class HadamardClassifier(QuantLayer):
    """`scale * (x @ weight.T) / |x|`, where `weight` is a fixed corner of a Hadamard matrix, and `|x|` a sample's norm.

    The products need no multiplier, and the only parameter is `scale`, the logits' temperature.

    Args:
        in_channels: The number of features.
        out_channels: That of classes: at most `in_channels`, rounded up to a power of two.
        fixed_scale: Whether `scale` stays at 1, rather than being trained.
    """

    weight: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        fixed_scale: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        require(is_whole(in_channels) and in_channels > 0, self, "in_channels", in_channels, "a count")
        most = 1 << (int(in_channels) - 1).bit_length()
        expected = f"a count up to {most}, or more `in_channels`: further classes would repeat the weights of others"
        require(is_whole(out_channels) and 0 < out_channels <= most, self, "out_channels", out_channels, expected)
        require(isinstance(fixed_scale, bool), self, "fixed_scale", fixed_scale, "True or False")
        super().__init__(return_quant_tensor=return_quant_tensor)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.register_buffer("weight", torch.empty(self.out_channels, self.in_channels, device=device, dtype=dtype))
        self.scale = nn.Parameter(self.weight.new_empty(1), requires_grad=not fixed_scale)
        self.reset_parameters()
        self._set_quantizer("input_quant", input_quant)
        self._set_quantizer("output_quant", output_quant)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(_signs(self.out_channels, self.in_channels))
        self.scale.fill_(1.0)

    def compute(self, x: Value) -> Value:
        values: Tensor = exact(x)
        if values.shape[-1:] != (self.in_channels,):
            cause = f"it takes {self.in_channels} features, but got the shape {tuple(values.shape)}."
            raise ConfigError(cause, "Flatten the input, and set `in_channels` to its size.", self)
        squares = values.square().sum(-1, keepdim=True)
        with exact_products(values.device.type):
            sums = F.linear(values, self.weight.to(values.dtype))
        return sums / torch.where(squares > 0, squares, 1.0).sqrt() * self.scale

    def quant_constants(self, input_grid: Grid | None = None) -> dict[str, Value]:
        return {"weight": QuantTensor(self.weight, Grid(scale=self.weight.new_ones(()), bits=1, kind="binary"))}

    def count_products(self, input_shape: torch.Size, output_shape: torch.Size) -> int:
        return output_shape.numel() * self.in_channels

    def as_linear(self) -> QuantLinear:
        """The products alone, for a target without a square root. Each sample's classes keep their order.

        The new layer shares this one's `input_quant`, and its weights are not trained.
        """
        layer = QuantLinear(self.in_channels, self.out_channels, False, "meta", weight_quant=None)
        layer.weight = nn.Parameter(torch.where(self.scale < 0, -self.weight, self.weight), requires_grad=False)
        layer.weight_quant, layer.input_quant = Binary(scale=Fixed(1.0)), self.input_quant  # type: ignore[assignment]
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"

    def _check_entries(self, state: Mapping[str, Any], prefix: str) -> None:
        if is_readable(weight := state.get(prefix + "weight")) and not ((weight.abs() - 1).abs() < 1e-3).all():
            cause = "the checkpoint's `weight` holds other values than 1 and -1, so it is another layer's."
            raise CheckpointError(cause, "Leave that entry out, and pass `strict=False`.", prefix.rstrip(".") or self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._check_entries(state_dict, prefix)  # in a model without quantizers, nothing else does
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _role(self, slot: str) -> Role:
        channels = self.in_channels if slot == "input_quant" else self.out_channels
        return Role(name=f"{type(self).__name__}.{slot}", channels=channels, axis=-1)


def _signs(rows: int, columns: int) -> Tensor:
    """Sylvester's matrix, with its columns' signs flipped by the Rudin-Shapiro sequence, so that no row sums to much.

    Sylvester's own first row is all ones, and would win or lose on every input that comes from a ReLU.
    """
    row, column = torch.arange(rows, device="cpu")[:, None], torch.arange(columns, device="cpu")
    bits = (row & column) ^ (column & (column >> 1))
    for shift in (16, 8, 4, 2, 1):
        bits = bits ^ (bits >> shift)
    return 1 - 2 * (bits & 1)
