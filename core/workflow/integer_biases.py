"""Finds the layers whose bias cannot lie on the grid of their sums."""

import math
from typing import Any

from torch import nn

from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy
from core.nn.weighted import WeightedLayer
from core.quant.provisional import provisional_scales
from core.quant.quantizers import RuleQuantizer
from core.tensor.quant_tensor import grid_of

# Beyond these bits of a weight and an input together, a 32-bit bias would fit only at the cost of the weights' scale.
_MAX_PRODUCT_BITS = 24


def without_accumulator_grid(model: nn.Module, example: Inputs) -> list[WeightedLayer]:
    """The layers whose bias must stay float: at some call, the weights or the input have no scale that fits."""
    copy, lacking = eval_copy(model, shares_weights=True), []
    pairs = zip(copy.modules(), model.modules(), strict=True)
    originals: dict[Any, WeightedLayer] = {twin: layer for twin, layer in pairs if isinstance(layer, WeightedLayer)}

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        grid = grid_of(args[0] if layer.input_quant is None else layer.input_quant(args[0]))
        if grid is None or not (grid.per_tensor and grid.is_integer) or grid.bits + widths[layer] > _MAX_PRODUCT_BITS:
            lacking.append(originals[layer])

    widths: dict[nn.Module, float] = {}
    for twin in originals:
        quantizer: Any = twin.weight_quant
        is_ours = isinstance(quantizer, RuleQuantizer)
        form = quantizer and (quantizer.form if is_ours else quantizer(twin.weight_by_output(twin.weight)).grid)
        has_groups = getattr(form, "blocks" if is_ours else "block", None) is not None
        widths[twin] = math.inf if form is None or form.minifloat is not None or has_groups else form.bits
        twin.weight_quant = twin.bias_quant = None
        twin.register_forward_pre_hook(note)
    with provisional_scales(copy, for_all=True):
        example.cloned().call(copy)
    return lacking
