"""A whole file: the operators, with the inputs and outputs that users see."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from core import UnsupportedError
from core.backend import LoweredModel
from core_plugin_tflite.formats import Int8
from core_plugin_tflite.writing.builder import Builder
from core_plugin_tflite.writing.graph import Operator, Tensor, serialized
from core_plugin_tflite.writing.layout import Value


class File:
    """With `float_io`, it starts with QUANTIZE and ends with DEQUANTIZE.

    Attributes:
        rounds_inputs: Whether float inputs are put on their grid first, so that ties do not decide a comparison.
    """

    rounds_inputs = False

    def __init__(self, builder: Builder, lowered: LoweredModel, float_io: bool) -> None:
        if builder.scale_errors:
            raise builder.scale_errors[0]
        self._builder = builder
        examples = zip(lowered.input_names, lowered.example, strict=True)
        self._inputs = {name: builder.inputs.get(name) or _unused(name, x.shape) for name, x in examples}
        self._outputs: dict[str, Value] = {}
        for name, site in zip(lowered.output_names, lowered.output_sites, strict=True):
            if site not in builder.values:
                raise UnsupportedError("it is an input or a constant.", "Leave it out of the model's result.", name)
            builder.site = site
            self._outputs[name] = self._output(builder.values[site])
        self._operators = [*builder.operators]
        if float_io:
            self._inputs = {name: self._from_float(x) for name, x in self._inputs.items()}
            self._outputs = {name: self._to_float(x) for name, x in self._outputs.items()}

    def content(self, outputs: Mapping[str, Value] | None = None) -> bytes:
        ends = ({name: x.tensor for name, x in each.items()} for each in (self._inputs, outputs or self._outputs))
        return serialized(self._operators, *ends)

    def encoded(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """The model's inputs as the file takes them."""
        arrays = []
        for x, value in zip(inputs, self._inputs.values(), strict=True):
            x, form = x.permute([*value.usual_order]).contiguous(), value.tensor.form
            steps = form.clamp((x / form.scale).round())
            if value.tensor.kind == "INT8":
                arrays.append((steps + form.zero_point).to(torch.int8).numpy())
            else:
                arrays.append((steps * form.scale if self.rounds_inputs else x).numpy())
        return arrays

    def decoded(self, arrays: Sequence[Any], outputs: Mapping[str, Value] | None = None) -> list[torch.Tensor]:
        results = []
        for array, value in zip(arrays, (outputs or self._outputs).values(), strict=True):
            y, form = torch.tensor(array).flatten()[value.index].float(), value.tensor.form
            results.append((y - form.zero_point) * form.scale if value.tensor.kind == "INT8" else y)
        return results

    def _output(self, x: Value) -> Value:
        """On a tensor of its own, which takes the output's name."""
        order, taken = x.usual_order, [each.tensor for each in (*self._inputs.values(), *self._outputs.values())]
        tensor = self._builder.arranged(x, order, x.shape_in(order))
        return Value.of(self._builder.reshaped(tensor, tensor.shape, always=tensor in taken), x.shape, order)

    def _from_float(self, x: Value) -> Value:
        source = Tensor("", x.tensor.shape, x.tensor.form, "FLOAT32")
        x.tensor.name += "/quantize"
        self._operators.insert(0, Operator("QUANTIZE", [source], x.tensor))
        return dataclasses.replace(x, tensor=source)

    def _to_float(self, x: Value) -> Value:
        result = Tensor("", x.tensor.shape, kind="FLOAT32")
        self._operators.append(Operator("DEQUANTIZE", [x.tensor], result))
        return dataclasses.replace(x, tensor=result)


def _unused(name: str, shape: torch.Size) -> Value:
    return Value.of(Tensor(name, tuple(shape), Int8(1.0)), shape, range(len(shape)))
