"""Pools and reductions."""

import math
from typing import Any

import torch
from torch import nn

from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool1d, QuantMaxPool2d
from core_plugin_qonnx.importer.operators.call import Call, converts
from core_plugin_qonnx.importer.operators.windows import Window, padded, window_of
from core_plugin_qonnx.importer.values import Value, apply, is_turned, permute, reshape, stored, to_last

# By the rank of the input.
_MAX: dict[int, Any] = {3: QuantMaxPool1d, 4: QuantMaxPool2d, 5: nn.MaxPool3d}
_AVERAGE: dict[int, Any] = {3: nn.AvgPool1d, 4: QuantAvgPool2d, 5: nn.AvgPool3d}
_GLOBAL: dict[str, dict[int, Any]] = {
    "mean": {3: nn.AdaptiveAvgPool1d, 4: QuantAdaptiveAvgPool2d},
    "amax": {3: nn.AdaptiveMaxPool1d, 4: nn.AdaptiveMaxPool2d},
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}


@converts("MaxPool")
def _max_pool(call: Call) -> Value:
    x, window = call.value(), window_of(call, call.attribute("kernel_shape"))
    if (ceil_mode := _ceil_mode(call, window)) is not None:
        return apply(_MAX[x.rank](window.kernel, window.strides, window.before, window.dilations, False, ceil_mode), x)
    # Repeating the edge changes no maximum, and keeps the values on their grid.
    fill: dict[str, Any] = {"mode": "replicate"} if max(window.dilations) == 1 else {"value": -math.inf}
    x = padded(x, window.before, _overhang(call, window), **fill)
    return apply(_MAX[x.rank](window.kernel, window.strides, 0, window.dilations), x)


@converts("AveragePool")
def _average_pool(call: Call) -> Value:
    x, window = call.value(), window_of(call, call.attribute("kernel_shape"))
    if max(window.dilations) > 1:
        raise call.unsupported("torch's average pools have no dilation.", "Export it as a depthwise convolution.")
    pool, counts_pads = _AVERAGE[x.rank], bool(call.attribute("count_include_pad"))
    if counts_pads and window.before != window.after:
        x = padded(x, window.before, window.after)
        return apply(pool(window.kernel, window.strides, 0, bool(call.attribute("ceil_mode"))), x)
    if (ceil_mode := _ceil_mode(call, window)) is not None:
        return apply(pool(window.kernel, window.strides, window.before, ceil_mode, counts_pads), x)
    pads = window.before, _overhang(call, window)
    y = apply(pool(window.kernel, window.strides), padded(x, *pads))
    if counts_pads:
        return y
    shares = apply(pool(window.kernel, window.strides), padded(stored(torch.ones(1, 1, *x.shape[2:])), *pads))
    return apply("div", y, stored(shares.tensor))


def _ceil_mode(call: Call, window: Window) -> bool | None:
    """The mode in which torch's pool, padded evenly, has the file's windows. None if there is no such mode."""
    if any(2 * pad > size for pad, size in zip(window.before, window.kernel, strict=True)):
        return None
    x, given = torch.empty(call.operand(0).shape, device="meta"), bool(call.attribute("ceil_mode"))
    pool = getattr(nn, f"MaxPool{len(window.kernel)}d")
    for mode in (given, not given):
        try:
            shape = pool(window.kernel, window.strides, window.before, window.dilations, False, mode)(x).shape
        except RuntimeError:  # no window fits
            continue
        if shape == call.shape:
            call.fixes_sizes |= mode != given or window.before != window.after
            return mode
    return None


def _overhang(call: Call, window: Window) -> list[int]:
    """How far the last windows reach beyond the input."""
    call.fixes_sizes = True
    ends = zip(window.reach(call.shape[2:]), window.before, call.operand(0).shape[2:], strict=True)
    return [max(reach - before - size, 0) for reach, before, size in ends]


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    x = call.value()
    return _reduce("mean" if call.node.op == "GlobalAveragePool" else "amax", x, list(range(2, x.rank)), True)


@converts(*_REDUCTIONS)
def _reduction(call: Call) -> Value:
    x, axes = call.value(), call.option(1, "axes")
    if not axes and call.attribute("noop_with_empty_axes"):
        return x
    axes = sorted({axis % x.rank for axis in axes or range(x.rank)})
    return _reduce(_REDUCTIONS[call.node.op], x, axes, bool(call.attribute("keepdims", 1)))


def _reduce(function: str, x: Value, axes: list[int], keeps: bool) -> Value:
    if is_turned(x) and axes == list(range(1, x.rank - 1)):
        y = _reduce(function, x.inputs[0], list(range(2, x.rank)), keeps)
        return permute(y, to_last(x.rank)) if keeps else y
    if axes == list(range(2, x.rank)) and x.rank in _GLOBAL.get(function, {}):
        y = apply(_GLOBAL[function][x.rank](1), x)
        return y if keeps else reshape(y, x.shape[:2])
    return apply(function, x, dim=tuple(axes), keepdim=keeps)


@converts("ArgMax")
def _arg_max(call: Call) -> Value:
    if call.attribute("select_last_index"):
        raise call.unsupported("torch picks the first of equal values, and this node the last.")
    return apply("argmax", call.value(), dim=call.attribute("axis", 0), keepdim=bool(call.attribute("keepdims", 1)))
