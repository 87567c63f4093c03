"""What `core.quantize` builds for FINN.

Thresholds take in batch norms and each channel's scale for free, so those stay, and training keeps their help. Only
integers flow between layers. Powers of two make the file equal the model bit for bit.
"""

from core.quant import Int, Recipe

RECIPE = Recipe(
    weight=Int(8, per_channel=True, power_of_two=True),
    activation=Int(8, power_of_two=True),
    fold_batch_norm=False,
    share_add_scale=True,
    share_cat_scale=True,
    integer_only=True,
)
