"""A table of what each layer of a model holds, and what it costs."""

from collections.abc import Iterator
from typing import Any

import attrs
from torch import nn

from core._tables import as_html, as_text
from core.graph.sites.costs import LayerSummary, count_costs

_HEADER = ("Layer", "Type", "Input", "Weight", "Output", "Size (bits)", "Bit operations", "Accumulator (bits)")
_NUMERIC = (5, 6, 7)


@attrs.frozen(repr=False)
class Summary:
    """What `core.summary` returns. It prints as a table, and renders as one in a notebook.

    Attributes:
        layers: The calls of quantized layers, and of others that have parameters, in order.
        size_bits: All parameters, also those that no layer holds. Scales and zero points count only for groups.
        float_size_bits: The same in float32.
    """

    layers: tuple[LayerSummary, ...]
    size_bits: int
    float_size_bits: int

    @property
    def bit_operations(self) -> int:
        return sum(layer.bit_operations for layer in self.layers)

    def __repr__(self) -> str:
        return f"{as_text(_HEADER, self._rows(), _NUMERIC)}\n{self._totals()}"

    def _repr_html_(self) -> str:
        return f"{as_html(_HEADER, self._rows(), _NUMERIC)}<p>{self._totals()}</p>"

    def _rows(self) -> Iterator[list[str]]:
        for each in self.layers:
            numbers = (each.size_bits, each.bit_operations, each.accumulator_bits)
            texts = each.name, each.type, each.input, each.weight, each.output
            yield [*texts, *(f"{n:,}" if n else "" for n in numbers)]

    def _totals(self) -> str:
        share = f", {self.size_bits / self.float_size_bits:.1%} of float32's" if self.float_size_bits else ""
        return f"Size: {self.size_bits:,} bits{share}. Bit operations for one sample: {self.bit_operations:,}."


def summary(model: nn.Module, example: Any = None) -> Summary:
    """Each layer's formats, size, bit operations and accumulator width. Like `check`, it works before training.

    Args:
        model: A float32 model. It is left as it was.
        example: As for `export`.
    """
    return Summary(*count_costs(model, example))
