"""Pools, means and resizing."""

from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema

from core import UnsupportedError
from core.backend import QuantResample
from core_plugin_tflite.formats import Int8, float32
from core_plugin_tflite.operations import AVERAGE_POOLS, Window, mean_dims, pair
from core_plugin_tflite.writing.builder import Builder, image_shape
from core_plugin_tflite.writing.elementwise import moved
from core_plugin_tflite.writing.layout import Value
from core_plugin_tflite.writing.padding import windowed


def mean(builder: Builder, x: Value) -> Value:
    shape, dims = builder.site.output_shape, mean_dims(builder.site.operation, x.shape)
    assert shape is not None
    assert dims is not None
    source, order = builder.arranged(x, x.order), [*x.order]
    axes = sorted(order.index(dim) + len(source.shape) - len(order) for dim in dims)
    kept = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    inputs, options = [source, builder.integers("axes", axes)], schema.ReducerOptionsT(keepDims=True)
    result = builder.add("MEAN", inputs, kept, Int8.of(builder.target()), options)
    index = Value.of(result, [1 if dim in dims else size for dim, size in enumerate(x.shape)], order).index
    return Value(result, index.reshape(shape), x.is_image and (len(shape) == len(x.shape) or min(dims) > 1))


def pool(builder: Builder, x: Value) -> Value:
    layer, shape = builder.site.operation, image_shape(builder.site.output_shape or ())
    window, is_average = Window.of(layer, x.shape), isinstance(layer, AVERAGE_POOLS)
    if window is None or builder.site.output_shape is None:
        remedy = "Use a pool with one size of window, without `dilation`, `divisor_override` or `return_indices`."
        raise UnsupportedError(f"no operator does {layer} on the shape {tuple(x.shape)}.", remedy)
    source = builder.image(x)
    # With SAME, the operator divides by the number of values inside the image.
    inside = window._replace(count_include_pad=False).counts(image := torch.ones(1, 1, *source.shape[1:3]))
    counts = window.counts(image)
    geometry = shape, window.kernel, window.stride, window.padding, "constant" if is_average else "lowest"
    source, padding = windowed(builder, source, *geometry, may_skip=not is_average or torch.equal(inside, counts))
    if is_average and padding == schema.Padding.VALID and counts.min() < window.kernel[0] * window.kernel[1]:
        remedy = "Use `count_include_pad=True` and `ceil_mode=False`."
        raise UnsupportedError("its windows at the edges have divisors that the operator's do not.", remedy)
    options = schema.Pool2DOptionsT(padding, *reversed(window.stride), *reversed(window.kernel))
    result = builder.add("AVERAGE_POOL_2D" if is_average else "MAX_POOL_2D", [source], shape, options=options)
    return _on_its_grid(builder, builder.as_image(result)) if is_average else builder.as_image(result)


def resize_linearly(builder: Builder, x: Value) -> Value:
    layer: Any = builder.site.operation
    source, shape = builder.image(x), image_shape(builder.site.output_shape or ())
    if layer.scale_factor is not None and not (layer.align_corners or layer.recompute_scale_factor):
        factors = layer.scale_factor if isinstance(layer.scale_factor, tuple | list) else [layer.scale_factor] * 2
        if any(size * factor % 1 for size, factor in zip(x.shape[2:], factors, strict=False)):
            remedy = "Pass `size`, or `recompute_scale_factor=True`."
            raise UnsupportedError(
                "its `scale_factor` is not the ratio of the two sizes, as the operator's is.", remedy
            )
    options = schema.ResizeBilinearOptionsT(bool(layer.align_corners), not layer.align_corners)
    result = builder.add("RESIZE_BILINEAR", [source, builder.integers("size", shape[1:3])], shape, options=options)
    return _on_its_grid(builder, builder.as_image(result))


def resize_to_nearest(builder: Builder, x: Value) -> Value:
    """It takes the option under which the operator picks the pixels that torch does."""
    source, shape = builder.image(x), image_shape(builder.site.output_shape or ())
    sizes = pair(x.shape[2:], len(x.shape) - 2)
    pixels = torch.arange(x.shape[2:].numel(), dtype=torch.float32).view(x.shape[2:])
    picked = builder.site.call(pixels.expand(x.shape))[0, 0].flatten()
    for centres in (False, True):
        rows, columns = (
            ((torch.arange(after) + centres / 2) * float32(before / after)).floor().clamp(max=before - 1)
            for before, after in zip(sizes, shape[1:3], strict=True)
        )
        if torch.equal(picked, (rows[:, None] * sizes[1] + columns).flatten()):
            inputs = source, builder.integers("size", shape[1:3])
            options = schema.ResizeNearestNeighborOptionsT(halfPixelCenters=centres)
            return builder.as_image(builder.add("RESIZE_NEAREST_NEIGHBOR", inputs, shape, options=options))
    raise UnsupportedError("it picks other pixels than the operator does.", "Pass `size`, or a whole `scale_factor`.")


def _on_its_grid(builder: Builder, x: Value) -> Value:
    """These operators keep their input's grid, as a QuantResample does. Another layer has a quantizer after it."""
    return x if isinstance(builder.site.layer, QuantResample) else moved(builder, x, Int8.of(builder.target()))
