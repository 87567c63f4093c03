"""Layers that narrow the sums of a linear or convolution layer, which must hand them on as a QuantTensor."""

from core._options import is_whole, require, strict_options
from core.nn.activation import QuantIdentity
from core.quant import LearnedBits, Trunc
from core.quant.narrowing import ClampQuantizer


@strict_options
class TruncQuantAccumulator(QuantIdentity):
    """Keeps the highest `bits` of its input's format, and drops the others. `bits` may be given as a `Trunc`."""

    def __init__(self, bits: int | LearnedBits | Trunc, *, return_quant_tensor: bool = False) -> None:
        super().__init__(bits if isinstance(bits, Trunc) else Trunc(bits), return_quant_tensor=return_quant_tensor)


@strict_options
class ClampQuantAccumulator(QuantIdentity):
    """Saturates its input at what `bits` can hold, and keeps its scale. Only the finished sum is clamped."""

    def __init__(self, bits: int, *, return_quant_tensor: bool = False) -> None:
        require(is_whole(bits) and 1 <= bits <= 32, self, "bits", bits, "a whole number from 1 to 32")
        super().__init__(ClampQuantizer(int(bits)), return_quant_tensor=return_quant_tensor)
