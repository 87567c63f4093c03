"""The quantized product of two activations."""

import copy
from typing import ClassVar

import torch

from core._options import strict_options
from core.errors import ConfigError
from core.kernels.precision import exact_products
from core.nn.layer import Quant, QuantLayer, Value, layer_options
from core.quant import Quantizer
from core.quant.format import Role
from core.tensor.quant_tensor import exact


@strict_options
class QuantMatMul(QuantLayer):
    """`input @ other`. Each factor has a quantizer of its own, and groups run along the dimension that is summed.

    Args:
        other_quant: Quantizes `other`. None makes a second quantizer like that of `input_quant`.
    """

    quantizer_slots: ClassVar[tuple[str, ...]] = ("input_quant", "other_quant", "output_quant")
    other_quant: Quantizer | None

    def __init__(
        self,
        *,
        input_quant: Quant = None,
        other_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        super().__init__(**layer_options(locals()))
        self._set_quantizer("other_quant", copy.deepcopy(input_quant) if other_quant is None else other_quant)

    def forward(self, input: Value, other: Value | None = None) -> Value:
        if other is None:
            raise ConfigError("it takes two tensors.", "Call it as `layer(a, b)`.", self)
        b, a = self._enter(other), self._enter(input)
        a = a if self.input_quant is None else self.input_quant(a)
        b = b if self.other_quant is None else self.other_quant(b)
        with exact_products(a.device.type):
            product = exact(a) @ exact(b)
        return self._leave(self.compute(product), torch.promote_types(input.dtype, other.dtype))

    def compute(self, x: Value) -> Value:
        return x

    def _role(self, slot: str) -> Role:
        remedy = "Use one scale for the tensor, or `dynamic=True`."
        return Role(name=f"QuantMatMul.{slot}", features=-2 if slot == "other_quant" else -1, per_channel_remedy=remedy)
