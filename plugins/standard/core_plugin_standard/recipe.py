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


def _run_time_input(layer: nn.Module, weight: Any, bits: Any, readers: int) -> Int | None:
    """MatMulNBits rounds each block of its input to 8 bits. The kernel for dynamic convolutions is slower than float.

    A zero point for each token cuts the error, but takes ten more nodes. So it goes where layers share those.
    """
    if not isinstance(layer, nn.Linear):
        return None
    is_narrow = isinstance(weight, Int) and isinstance(weight.bits, int) and weight.bits <= 4
    size = weight.group_size if isinstance(weight, Int) else None
    block = math.gcd(size or USUAL_BLOCK, USUAL_BLOCK)
    if block in BLOCKS and (size is not None or (is_narrow and bits is None)):
        return Int(bits or 8, dynamic=True, group_size=block)
    return None if bits is None else Int(bits, dynamic=True, symmetric=readers == 1 or bits != 8)


RECIPE = Recipe(
    weight=Int(8, per_channel=True, pair_limit=PAIR_LIMIT),
    low_bit_weight=Int(4, per_channel=True, symmetric=False),
    activation=Int(8, symmetric=False),
    quantize_results_of=(QuantConv1d, QuantConv2d, QuantConv3d),
    integer_joins=True,
    channel_gains=True,
    run_time_input=_run_time_input,
)
