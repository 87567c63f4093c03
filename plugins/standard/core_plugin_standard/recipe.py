"""What `core.quantize` builds for ONNX Runtime.

Its convolution kernel takes and gives 8-bit codes, and has no room for a batch norm. A scale for each output channel
and an activation's zero point cost it nothing. Nor does the zero point of a narrow weight, since the file holds
`code - zero_point` in a byte. Its sums and concatenations rescale their inputs.
"""

from core.nn import QuantConv1d, QuantConv2d
from core.quant import Int, Recipe
from core_plugin_standard.storage import PAIR_LIMIT

RECIPE = Recipe(
    weight=Int(8, per_channel=True, pair_limit=PAIR_LIMIT),
    low_bit_weight=Int(4, per_channel=True, symmetric=False),
    activation=Int(8, symmetric=False),
    quantize_results_of=(QuantConv1d, QuantConv2d),
    integer_joins=True,
)
