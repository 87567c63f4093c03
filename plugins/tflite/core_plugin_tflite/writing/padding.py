"""Padding, as an operator or as the option of a convolution or a pool."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from core import UnsupportedError
from core_plugin_tflite.formats import LOWEST, Operand
from core_plugin_tflite.operations import Pair
from core_plugin_tflite.writing.builder import Builder
from core_plugin_tflite.writing.graph import Tensor
from core_plugin_tflite.writing.layout import Value

_MODES = {
    "constant": (nn.ConstantPad1d, nn.ConstantPad2d),
    "reflect": (nn.ReflectionPad1d, nn.ReflectionPad2d),
    "replicate": (nn.ReplicationPad1d, nn.ReplicationPad2d),
    "circular": (nn.CircularPad1d, nn.CircularPad2d),
}
PAD_LAYERS = tuple(cls for classes in _MODES.values() for cls in classes)


def pad(builder: Builder, x: Value) -> Value:
    site = builder.site
    layer: Any = site.operation
    if isinstance(layer, nn.Module):
        mode = next(mode for mode, classes in _MODES.items() if isinstance(layer, classes))
        given: dict[str, Any] = {"pad": layer.padding, "mode": mode, "value": getattr(layer, "value", 0)}
    else:
        given = dict(zip(("input", "pad", "mode", "value"), site.args, strict=False), **site.kwargs)
    sizes = [*given["pad"]]
    if given.get("value") or min(sizes) < 0:
        raise UnsupportedError("it pads with another value than 0, or cuts.", "Pad with zeros, and cut with a slice.")
    pads = [*[(0, 0)] * (len(x.shape) - len(sizes) // 2), *reversed([*zip(sizes[::2], sizes[1::2], strict=True)])]
    source = builder.arranged(x, order := x.order)
    pads = [*[(0, 0)] * (len(source.shape) - len(order)), *[pads[dim] for dim in order]]
    return Value.of(
        padded(builder, source, pads, given.get("mode", "constant")), site.output_shape or (), order, x.is_image
    )


def padded(builder: Builder, x: Tensor, pads: Sequence[Pair], mode: str = "constant") -> Tensor:
    """The mode `lowest` is for a max pool."""
    widest, shape = max(map(max, pads)), [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    inputs = [x, builder.integers("paddings", pads)]
    if not widest:
        return x
    if mode == "constant" or (mode == "lowest" and x.codes[0] >= x.form.zero_point):
        result = builder.add("PAD", inputs, shape)
        result.codes = min(x.codes[0], x.form.zero_point), max(x.codes[1], x.form.zero_point)
        return result
    if mode == "lowest":
        lowest = builder.constant(Operand(torch.tensor([LOWEST - x.form.zero_point]), x.form))
        return builder.add("PADV2", [*inputs, lowest.tensor], shape)
    if mode == "reflect" or (mode == "replicate" and widest == 1):
        kind = schema.MirrorPadMode.REFLECT if mode == "reflect" else schema.MirrorPadMode.SYMMETRIC
        return builder.add("MIRROR_PAD", inputs, shape, options=schema.MirrorPadOptionsT(kind))
    raise UnsupportedError(f"no operator pads by {widest} in the mode '{mode}'.", "Pad with zeros, or by reflection.")


def windowed(
    builder: Builder,
    x: Tensor,
    shape: Sequence[int],
    reach: Sequence[int],
    stride: Pair,
    before: Sequence[int],
    mode: str = "constant",
    may_skip: bool = True,
) -> tuple[Tensor, int]:
    """The input and the option that give an output of this shape. With `may_skip`, the operator may do the padding."""
    axes = [*zip(x.shape[1:3], shape[1:3], reach, stride, before, strict=True)]
    pads = [(first, max((count - 1) * step + width - size - first, 0)) for size, count, width, step, first in axes]
    is_same = all(
        count == math.ceil(size / step) and first == max((count - 1) * step + width - size, 0) // 2
        for size, count, width, step, first in axes
    )
    if is_same and may_skip and any(map(any, pads)):
        return x, schema.Padding.SAME
    return padded(builder, x, [(0, 0), *pads, (0, 0)], mode), schema.Padding.VALID
