"""The quantized upsampling."""

from torch import nn

from core._options import require, strict_options
from core.nn.kernel import as_the_kernel
from core.nn.layer import Quant, QuantLayer, Value, layer_options

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area")


@strict_options
class QuantUpsample(QuantLayer, nn.Upsample):  # type: ignore[misc]
    """`nn.Upsample`. The nearest modes keep their input's grid. The others leave it: give them an `output_quant`."""

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        require((size is None) != (scale_factor is None), self, "size", size, "either `size` or `scale_factor`")
        require(mode in _MODES, self, "mode", mode, f"one of {', '.join(_MODES)}")
        super().__init__(size, scale_factor, mode, align_corners, recompute_scale_factor, **layer_options(locals()))

    def compute(self, x: Value) -> Value:
        y: Value = as_the_kernel(self, lambda kernel: kernel.apply(self, x), lambda: self._float_forward(x), x)
        return y
