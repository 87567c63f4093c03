"""The geometry of convolutions and pools, as FINN's sliding windows take it."""

from torch import nn

from core import UnsupportedError
from core.backend import Site
from core.backend.onnx import Kernel1dApplHandler, Kernel2dApplHandler

Window = dict[str, list[int]]


def image_window(site: Site, layer: nn.Module) -> Window:
    """A convolution's or a pool's attributes. A sequence is an image that is one wide."""
    sizes = site.input_shapes[0][2:]
    window = (Kernel2dApplHandler if len(sizes) == 2 else Kernel1dApplHandler).window(site, layer)
    pads = window.pop("pads")
    for dim, size in enumerate(sizes):  # FINN refuses a stride beyond the image, where one window is left anyway
        window["strides"][dim] = min(window["strides"][dim], size + sum(pads[dim :: len(sizes)]))
    if len(sizes) == 2:
        return window | {"pads": pads}
    return {name: [*values, 1] for name, values in window.items()} | {"pads": [pads[0], 0, pads[1], 0]}


def transposed_window(site: Site, layer: nn.Module) -> Window:
    """The same for a transposed convolution."""
    dims = len(site.input_shapes[0]) - 2
    window = (Kernel2dApplHandler if dims == 2 else Kernel1dApplHandler).window(site, layer)
    most = [gap * (size - 1) for gap, size in zip(window["dilations"], window["kernel_shape"], strict=True)]
    if any(pad > reach for pad, reach in zip(window["pads"], most, strict=False)):
        cause = "its padding crops more than its kernel adds, and FINN cannot crop."
        raise UnsupportedError(cause, f"Use a `padding` of {tuple(most)} at most, or a larger kernel.")
    if dims == 2:
        return window
    pads = window.pop("pads")
    window = {name: [*values, int(name != "output_padding")] for name, values in window.items()}
    return window | {"pads": [pads[0], 0, pads[1], 0]}


def drop_idle_padding(site: Site, window: Window) -> dict[int, int]:
    """FINN cannot pad a dimension of size 1. There, cuts the kernel to the one tap that meets data, and returns it."""
    assert site.output_shape is not None
    taps = {}
    for dim, (size, count) in enumerate(zip(site.input_shapes[0][2:], site.output_shape[2:], strict=False)):
        if size == 1 and any(window["pads"][dim::2]):
            taps[dim], rest = divmod(window["pads"][dim], window["dilations"][dim])
            if count > 1 or rest or taps[dim] >= window["kernel_shape"][dim]:
                raise UnsupportedError("FINN cannot pad a dimension of size 1.", "Use `padding=0` in that dimension.")
            window["kernel_shape"][dim] = window["strides"][dim] = window["dilations"][dim] = 1
            window["pads"][dim] = window["pads"][dim + 2] = 0
    return taps


def is_pointwise(window: Window) -> bool:
    return window["kernel_shape"] == window["strides"] == [1, 1] and not any(window["pads"])
