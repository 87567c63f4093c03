"""The quantized dropout."""

from torch import nn

from core._options import is_real, require, strict_options
from core.nn.layer import Quant, QuantLayer, Value, layer_options


@strict_options
class QuantDropout(QuantLayer, nn.Dropout):  # type: ignore[misc]
    """`nn.Dropout`. In training a code stays or becomes that of zero, on the scale divided by `1 - p`.

    `inplace` is accepted and has no effect.
    """

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        require(is_real(p) and 0 <= p <= 1, self, "p", p, "a share from 0 to 1")
        super().__init__(p, **layer_options(locals()))

    def compute(self, x: Value) -> Value:
        return self._float_forward(x)
