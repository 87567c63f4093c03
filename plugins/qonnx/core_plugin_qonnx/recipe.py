"""What `core.quantize` builds for the two targets."""

import attrs

from core.quant import Int, Recipe

# An interchange file keeps its batch norms for the consumer to fold, and its joins suit one that adds integers.
QONNX_RECIPE = Recipe(
    fold_batch_norm=False, share_add_scale=True, share_cat_scale=True, float_joins=True, integer_only=True
)

# hls4ml has one fixed-point type for each tensor. It would compute a batch norm in fixed point, and so not exactly.
_FIXED_POINT = Int(8, power_of_two=True)
HLS4ML_RECIPE = attrs.evolve(
    QONNX_RECIPE, weight=_FIXED_POINT, activation=_FIXED_POINT, fold_batch_norm=True, float_joins=False
)
