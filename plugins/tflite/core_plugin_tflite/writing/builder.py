"""Collects the operators of a file, one site after another."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from core import Grid, UnsupportedError
from core.backend import Site
from core_plugin_tflite.formats import Int8, Operand, fits_int8
from core_plugin_tflite.runtimes import Runtime
from core_plugin_tflite.writing import layout
from core_plugin_tflite.writing.graph import Operator, Tensor, integers
from core_plugin_tflite.writing.layout import Order, Value

_MOST_TRANSPOSED_DIMS = 5
_ORDER_REMEDY = "Use `reshape`, `permute`, `flatten` and slices with a positive step, or do this outside the model."


class Builder:
    """A method that cannot do its work raises UnsupportedError, which is then reported for the current `site`.

    Attributes:
        values: The result of each site so far.
        readable: Those of the quantizers, by key, as long as no later site has changed their tensor.
        cautions: Warnings about the current site, each with its remedy.
        inexact: The layers that the model computes without this runtime's arithmetic.
        scale_errors: What is wrong with the present scales. It stops an export, but calibration may still mend it.
    """

    site: Site

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.operators = runtime, list[Operator]()
        self.inputs: dict[str, Value] = {}
        self.values: dict[Site, Value] = {}
        self.readable: dict[str, Value] = {}
        self.cautions: list[tuple[str, str]] = []
        self.inexact: list[str] = []
        self.scale_errors: list[UnsupportedError] = []

    def add(
        self,
        name: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int] | None = None,
        form: Int8 | None = None,
        options: Any = None,
        version: int | None = None,
    ) -> Tensor:
        """An operator. Without a `form`, it keeps its first input's grid and range, and without a `shape` its shape."""
        first = inputs[0]
        output = Tensor(f"{self.site.key}/{name.lower()}", tuple(first.shape if shape is None else shape))
        output.form, output.codes = (first.form, first.codes) if form is None else (form, output.codes)
        output.producer = Operator(name, inputs, output, options, version)
        self.operators.append(output.producer)
        return output

    def integers(self, role: str, values: Any) -> Tensor:
        return integers(f"{self.site.key}/{role}", values)

    def constant(self, x: Operand) -> Value:
        codes = (x.steps.cpu() + x.form.zero_point).numpy().astype(np.int8)
        tensor = Tensor(f"{self.site.key}/constant", codes.shape, x.form, data=codes)
        return Value.of(tensor, codes.shape, range(codes.ndim))

    def target(self) -> Grid:
        """The grid onto which the current site's operator rounds."""
        grid = next_grid(self.site)
        if grid is None:
            remedy = "Give it an `output_quant` such as `Int(8, symmetric=False)`, or start from `core.quantize`."
            raise UnsupportedError("no quantizer alone reads its result, but every tensor in the file is int8.", remedy)
        return checked(grid)

    def require_scales(self, holds: Any, cause: str) -> None:
        if not holds:
            remedy = "Calibrate on real data, on which the layer's result is not almost zero, or remove the layer."
            self.scale_errors.append(UnsupportedError(f"{cause} for {self.runtime.name}.", remedy, self.site.name))

    def changes(self, tensor: Tensor) -> None:
        self.readable = {key: value for key, value in self.readable.items() if value.tensor is not tensor}

    def reshaped(self, x: Tensor, shape: Sequence[int], always: bool = False) -> Tensor:
        if x.shape == tuple(shape) and not always:
            return x
        if x.data is not None:
            return dataclasses.replace(x, shape=tuple(shape), data=x.data.reshape(shape))
        return self.add("RESHAPE", [x, self.integers("shape", shape)], shape)

    def arranged(self, x: Value, order: Order, shape: Sequence[int] | None = None) -> Tensor:
        """A tensor with the dimensions in this order. Without a `shape`, it may have more leading ones."""
        tensor, index = x.tensor, x.index.permute([*order])
        if tensor.data is not None:
            tensor = dataclasses.replace(tensor, shape=tuple(index.shape), data=tensor.data.flatten()[index.numpy()])
        elif index.numel() != tensor.size:
            raise UnsupportedError("its input repeats values, and no operator here does that.", _ORDER_REMEDY)
        elif not layout.is_in_order(index) and not self._reorders_rows(x, index):
            tensor = self._transposed(tensor, index)
        is_right = shape is None and tensor.shape[-index.dim() :] == tuple(index.shape)
        return tensor if is_right else self.reshaped(tensor, index.shape if shape is None else shape)

    def image(self, x: Value) -> Tensor:
        """With four dimensions and the channels last."""
        if len(x.shape) not in (3, 4):
            raise UnsupportedError(f"its input has the shape {tuple(x.shape)}.", "Pass batches of images or sequences.")
        return self.arranged(x, layout.channels_last(len(x.shape)), image_shape(x.shape))

    def as_image(self, tensor: Tensor) -> Value:
        """The current site's result."""
        shape = self.site.output_shape
        assert shape is not None
        return Value.of(tensor, shape, layout.channels_last(len(shape)), is_image=True)

    def sliced(self, x: Value) -> Value:
        """On a tensor that holds no other values."""
        for shape in (x.tensor.shape, *self._other_shapes(x)):
            if (found := layout.as_slices(x.index, shape)) is not None:
                box = self.cropped(self.reshaped(x.tensor, shape), found[0])
                return Value(box, found[1], x.is_image)
        raise UnsupportedError("it picks values that are no slice of the file's tensor.", _ORDER_REMEDY)

    def _other_shapes(self, x: Value) -> Iterator[tuple[int, ...]]:
        for source in filter(None, self.site.producers):
            if source in self.values:
                yield self.values[source].shape_in(self.values[source].order)

    def cropped(self, x: Tensor, ranges: Sequence[range]) -> Tensor:
        if tuple(map(len, ranges)) == x.shape:
            return x
        ends = [self.integers(end, [getattr(each, end) for each in ranges]) for end in ("start", "stop", "step")]
        return self.add("STRIDED_SLICE", [x, *ends], [*map(len, ranges)], options=schema.StridedSliceOptionsT())

    def _reorders_rows(self, x: Value, index: torch.Tensor) -> bool:
        """A linear layer whose result is viewed as an image can give its outputs in the image's order."""
        operator, is_one_row = x.tensor.producer, x.tensor.size == x.tensor.shape[-1]
        if operator is None or operator.name not in ("FULLY_CONNECTED", "CONV_2D") or not (is_one_row and x.is_private):
            return False
        if operator.inputs[0].size != operator.inputs[1].shape[-1] or len(index.unique()) != index.numel():
            return False
        rows = index.flatten().numpy()
        for each in operator.inputs[1:]:
            each.data, each.scales = each.data[rows], each.scales[rows] if len(each.scales) > 1 else each.scales
        self.changes(x.tensor)
        return True

    def _transposed(self, x: Tensor, index: torch.Tensor) -> Tensor:
        found = layout.as_transposition(index)
        if found is None or len(found[0]) > _MOST_TRANSPOSED_DIMS:
            raise UnsupportedError("its input is in an order that no transposition gives.", _ORDER_REMEDY)
        shape, permutation = found
        cause = "its input is in another order than it needs with the channels last, so the file has a TRANSPOSE."
        self.cautions.append((cause, "That is exact, but costs time. Avoid the reshape or permutation before it."))
        inputs = self.reshaped(x, shape), self.integers("permutation", permutation)
        return self.add("TRANSPOSE", inputs, [shape[dim] for dim in permutation])


def image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], *[1] * (4 - len(shape)), *shape[2:], shape[1]


def next_grid(site: Site | None) -> Grid | None:
    """That of the quantizer which the site's result reaches with no other change than a choice of values."""
    while site is not None and not site.quantizes:
        site = site.next if site.next is not None and site.next.selects else None
    return None if site is None else site.output_grid


def checked(grid: Grid) -> Grid:
    if not fits_int8(grid) or grid.rounding != "half_even":
        cause = (
            f"its result is {grid.name}{'' if grid.per_tensor else ' with several scales'}, rounded {grid.rounding}."
        )
        remedy = "Activations must be `Int` of up to 8 bits, with one scale and the default rounding."
        raise UnsupportedError(cause, remedy)
    return grid
