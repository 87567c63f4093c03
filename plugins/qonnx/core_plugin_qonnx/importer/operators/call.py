"""What a converter is given."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from core import UnsupportedError
from core_plugin_qonnx.importer import reference
from core_plugin_qonnx.importer.activations import as_value
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.file import STANDARD, Node, damaged
from core_plugin_qonnx.importer.values import Value

Operand = Value | Constant


@attrs.define(slots=False)
class Call:
    """A node with its converted inputs. A converter sets `fixes_sizes` if its result holds only for their sizes."""

    node: Node
    inputs: list[Operand | None]
    fixes_sizes: bool = False

    @functools.cached_property
    def arrays(self) -> reference.Arrays:
        return [x.array if isinstance(x, Constant) else None if x is None else x.tensor.numpy() for x in self.inputs]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        """The reference's results."""
        return reference.run(self.node, self.arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return self.expected[0].shape

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def optional(self, place: int) -> Operand | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def operand(self, place: int) -> Operand:
        if (x := self.optional(place)) is None:
            raise damaged(f"input {place} is missing.", self.node.label)
        return x

    def value(self, place: int = 0) -> Value:
        return as_value(self.operand(place))

    def tensor(self, place: int, what: str) -> Tensor:
        """An input that must be a plain constant."""
        x = self.operand(place)
        if isinstance(x, Value):
            cause = f"its {what} is computed from the input, and only a constant one can be imported."
            raise UnsupportedError(cause, f"Export the model with a fixed {what}.", self.node.label)
        return x.tensor

    def option(self, place: int, name: str, default: Any = None) -> Any:
        """A number or a list that is an attribute in older opsets, and a constant input in newer ones."""
        return self.attribute(name, default) if self.optional(place) is None else self.tensor(place, name).tolist()

    def unsupported(self, cause: str, remedy: str = "Export the model without it.") -> UnsupportedError:
        return UnsupportedError(cause, remedy, self.node.label)


Converter = Callable[[Call], Any]  # gives an Operand, or a list of them for several outputs
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*ops: str, domain: str = STANDARD) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, op): converter for op in ops})
        return converter

    return register
