"""Reshapes, permutations, slices and `cat`."""

import dataclasses
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema

from core import UnsupportedError
from core.backend import Site, torch_functions
from core_plugin_tflite.writing.builder import Builder
from core_plugin_tflite.writing.layout import Value

PERMUTATIONS = torch_functions("permute transpose movedim moveaxis swapaxes swapdims")
LIKE_ANOTHER = torch_functions("view_as reshape_as expand_as")
_MOST_PARTS = 10  # of one operator in Micro


def rearrange(builder: Builder, x: Value, *models: Value) -> Value | None:
    """The site moves the index as it would the values. The parts of a `split` go to the sites that pick them."""
    site = builder.site
    result = site.call(x.index.double(), *[each.index.double() for each in models])
    if isinstance(result, torch.Tensor):
        return _taken(builder, x, result)
    for user in site.users:
        builder.values[user] = _taken(builder, dataclasses.replace(x, is_private=False), result[user.args[1]])
    return None


def _taken(builder: Builder, x: Value, places: torch.Tensor) -> Value:
    is_permuted, index = builder.site.is_a(*PERMUTATIONS), places.long()
    if not index.numel():
        raise UnsupportedError("its result is empty.", "Remove it.")
    is_image = not is_permuted and (index.dim() == 4 or (x.is_image and index.dim() == len(x.shape)))
    result = dataclasses.replace(x, index=index, is_image=is_image)
    is_part = index.numel() < x.index.numel() and len(index.unique()) < x.tensor.size
    return builder.sliced(result) if is_part else result


def cat(builder: Builder, *parts: Value) -> Value:
    site, first = builder.site, parts[0]
    if len({x.tensor.form for x in parts}) > 1:
        remedy = "Use a QuantCat with an `input_quant`, or start from `core.quantize`."
        raise UnsupportedError("its inputs lie on different grids, and the operator takes one.", remedy)
    order = [*first.order]
    axis = order.index(_dim(site) % len(order)) - len(order)
    ones = (1,) * (len(first.tensor.shape) - len(order))
    tensors = [builder.arranged(x, order, ones + x.shape_in(order)) for x in parts]
    while len(tensors) > 1:
        some, shape = tensors[:_MOST_PARTS], [*tensors[0].shape]
        shape[axis] = sum(x.shape[axis] for x in some)
        options = schema.ConcatenationOptionsT(axis % len(shape))
        tensors[:_MOST_PARTS] = [builder.add("CONCATENATION", some, shape, options=options)]
        tensors[0].codes = min(x.codes[0] for x in some), max(x.codes[1] for x in some)
    return dataclasses.replace(Value.of(tensors[0], site.output_shape or (), order, first.is_image), is_private=False)


def _dim(site: Site) -> int:
    given: Any = site.args[1] if len(site.args) > 1 else site.kwargs.get("dim", site.kwargs.get("axis"))
    return int(getattr(site.layer, "dim", 0) if given is None else given)
