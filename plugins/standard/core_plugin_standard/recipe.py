"""What `core.quantize` builds for ONNX Runtime.

Its convolution kernel takes and gives 8-bit codes, and has no room for a batch norm. A scale for each output channel
and an activation's zero point cost it nothing. Nor does the zero point of a narrow weight, since the file holds
`code - zero_point` in a byte. Its sums and concatenations rescale their inputs.
"""

import math
from typing import Any

from torch import nn

from core.nn import QuantConv1d, QuantConv2d, QuantConv3d
from core.quant import Int, Recipe
from core_plugin_standard.nbits import BLOCKS, USUAL_BLOCK
from core_plugin_standard.storage import PAIR_LIMIT


def _run_time_input(layer: nn.Module, weight: Any, bits: Any) -> Int | None:
    """MatMulNBits rounds each block of its input to 8 bits. The kernel for dynamic convolutions is slower than float."""
    if not isinstance(layer, nn.Linear) or not isinstance(weight, Int):
        return Int(bits, dynamic=True) if isinstance(layer, nn.Linear) and bits is not None else None
    is_narrow = isinstance(weight.bits, int) and weight.bits <= 4
    if weight.group_size is None and (bits is not None or not is_narrow):
        return None if bits is None else Int(bits, dynamic=True)
    block = math.gcd(weight.group_size or USUAL_BLOCK, USUAL_BLOCK)
    if bits is None and block not in BLOCKS:
        return None
    return Int(bits or 8, dynamic=True, group_size=block if block in BLOCKS else None)


RECIPE = Recipe(
    weight=Int(8, per_channel=True, pair_limit=PAIR_LIMIT),
    low_bit_weight=Int(4, per_channel=True, symmetric=False),
    activation=Int(8, symmetric=False),
    quantize_results_of=(QuantConv1d, QuantConv2d, QuantConv3d),
    integer_joins=True,
    run_time_input=_run_time_input,
)
