"""The geometry of convolutions and pools."""

from collections.abc import Sequence

import attrs

from core_plugin_qonnx.importer.operators.call import Call
from core_plugin_qonnx.importer.values import Value, apply

Sizes = tuple[int, ...]


@attrs.frozen
class Window:
    """`before` and `after` are the pads, with `auto_pad` worked out."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes

    @property
    def spans(self) -> Sizes:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    def reach(self, counts: Sequence[int]) -> Sizes:
        """The lengths that so many windows cover."""
        return tuple((n - 1) * stride + span for n, stride, span in zip(counts, self.strides, self.spans, strict=True))


def window_of(call: Call, kernel: Sequence[int], *, transposed: bool = False) -> Window:
    dims = len(kernel)
    strides, dilations = (tuple(call.attribute(name) or [1] * dims) for name in ("strides", "dilations"))
    auto = call.attribute("auto_pad", "NOTSET")
    pads = (call.attribute("pads") if auto in ("NOTSET", "") else None) or [0] * (2 * dims)
    window = Window(tuple(kernel), strides, dilations, tuple(pads[:dims]), tuple(pads[dims:]))
    if not auto.startswith("SAME") and not call.attribute("output_shape"):
        return window
    call.fixes_sizes |= max(strides) > 1 or transposed
    sizes, counts = call.operand(0).shape[2:], call.shape[2:]
    if transposed:
        extras = call.attribute("output_padding") or [0] * dims
        sizes, counts = tuple(size - extra for size, extra in zip(counts, extras, strict=True)), sizes
    totals = [max(reach - size, 0) for reach, size in zip(window.reach(counts), sizes, strict=True)]
    small, large = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    before, after = (small, large) if auto == "SAME_UPPER" else (large, small)
    return attrs.evolve(window, before=before, after=after)


def padded(x: Value, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    """Pads the last dimensions."""
    if not any(before) and not any(after):
        return x
    pads = tuple(pad for pair in zip(reversed(before), reversed(after), strict=True) for pad in pair)
    return apply("pad", x, pad=pads, mode=mode, value=value or None)
