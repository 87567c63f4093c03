"""Operators that change an image's size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from core.nn import QuantUpsample
from core_plugin_qonnx.importer import reference
from core_plugin_qonnx.importer.operators.call import Call, converts
from core_plugin_qonnx.importer.values import Value, apply, is_turned, permute, stored, to_first, to_last

_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


@converts("Resize", "Upsample")
def _resize(call: Call) -> Value:
    """ONNX has many ways to place and round coordinates, so torch's are tried against the reference."""
    for place in range(1, len(call.inputs)):
        call.option(place, "size")  # raises unless it is a constant
    x, mode = call.value(), call.attribute("mode", "nearest")
    is_last = x.rank > 2 and call.shape[-1] == x.shape[-1] and (is_turned(x) or call.shape[1] != x.shape[1])
    order = to_first(x.rank) if is_last else tuple(range(x.rank))
    probe = torch.randn(x.shape, dtype=torch.float32)
    wanted = _run(call, probe).permute(order)
    for layer in _candidates(call, mode, probe.permute(order).shape, wanted.shape, order):
        result = layer(probe.permute(order))
        if result.shape == wanted.shape and torch.allclose(result, wanted, rtol=0, atol=1e-4):
            y = apply(layer, permute(x, order))
            call.fixes_sizes = layer.size is not None or not _has_scales(call)
            return permute(y, to_last(x.rank)) if is_last else y
    remedy = "Export it with `nearest` and a whole factor, or with `half_pixel` or `align_corners` coordinates."
    raise call.unsupported(f"torch has no {mode} interpolation with these coordinates and options.", remedy)


def _run(call: Call, x: Tensor) -> Tensor:
    return torch.tensor(reference.run(call.node, [x.numpy(), *call.arrays[1:]])[0])


def _scales(call: Call) -> list[float]:
    return list(call.option(1 if call.node.opset < 11 else 2, "scales") or [])


def _has_scales(call: Call) -> bool:
    return len(_scales(call)) == len(call.shape)


def _candidates(
    call: Call, mode: str, before: torch.Size, after: torch.Size, order: tuple[int, ...]
) -> Iterator[QuantUpsample]:
    if len(before) not in _LINEAR or before[:2] != after[:2]:
        return
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    factors = [_scales(call)[dim] for dim in order] if _has_scales(call) else ratios
    styles: list[dict[str, Any]] = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    if mode != "nearest":
        name = "bicubic" if mode == "cubic" else _LINEAR[len(before)]
        styles = [{"mode": name, "align_corners": aligns} for aligns in (False, True)]
    for style in styles:
        yield QuantUpsample(scale_factor=tuple(factors[2:]), **style)
        yield QuantUpsample(tuple(after[2:]), **style)


@converts("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    x, size = call.value(), call.attribute("blocksize")
    if call.attribute("mode", "DCR") == "DCR":
        x = _regrouped(x, size * size)
    return apply(nn.PixelShuffle(size), x)


@converts("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    x = call.value()
    return _regrouped(apply(nn.PixelUnshuffle(call.attribute("blocksize")), x), x.shape[1])


def _regrouped(x: Value, groups: int) -> Value:
    """Takes a channel from each group in turn."""
    if groups in (1, x.shape[1]):
        return x
    return apply("index_select", x, stored(torch.arange(x.shape[1]).reshape(groups, -1).T.flatten()), dim=1)
