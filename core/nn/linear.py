"""The quantized linear layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from core._options import strict_options
from core.nn.layer import Quant, layer_options
from core.nn.weighted import INT8, WeightedLayer


@strict_options
class QuantLinear(WeightedLayer, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with a quantized weight and, if asked, a quantized bias, input and output."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, **layer_options(locals()))

    def apply_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


class QuantTransposedLinear(QuantLinear):
    """Stands in for a layer that holds its weight as (inputs, outputs), as GPT-2's `Conv1D` does.

    Its `weight` is a linear layer's. Its `state_dict` keeps the other layout, so that checkpoints fit both models.
    """

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].T

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Tensor) and weight.dim() == 2:
            state_dict = {**state_dict, prefix + "weight": weight.T}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
