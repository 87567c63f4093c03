"""With `integer_input`, the host quantizes the input, and the file takes the integers."""

import json

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site
from core_plugin_finn.layout import as_table, from_table
from core_plugin_finn.operand import Operand, Quantization, require_exact
from core_plugin_finn.placeholders import annotate
from core_plugin_finn.streams import Stream
from core_plugin_finn.thresholds import Thresholding


class HostInput(nn.Module):
    """All that the model does to one input up to its first quantizer. It moves `operand` on, and writes no node.

    Attributes:
        name: The input's name.
    """

    def __init__(self, site: Site, operand: Operand, quantization: Quantization) -> None:
        super().__init__()
        operand.require_channels()
        self.name = _input_before(site)
        self._before, self._shape, self._quantization = operand.stream, operand.shape, quantization
        wire = quantization.wire()
        require_exact(wire)
        assert wire.datatype is not None
        self._datatype = wire.datatype
        operand.nodes.append(self)
        if wire.binary:  # FINN's XNOR layers need a MultiThreshold to turn -1 and +1 into one bit
            operand.nodes.append(Thresholding(torch.tensor([[-2.0, 0.0, 0.0]]), wire.datatype, binary=True))
        operand.stream = Stream(wire)

    def encode(self, x: Tensor) -> Tensor:
        """What the file takes in the place of `x`."""
        shaped = x.reshape(self._shape)
        levels = self._quantization.levels(self._before.real(as_table(shaped)))
        return from_table(levels.float(), shaped).reshape(x.shape)

    def describe(self) -> str:
        """For the file's metadata."""
        quantization, grid = self._quantization, self._quantization.grid
        facts = {
            "scale": quantization.scale.tolist(),
            "rounding": "sign" if grid.kind == "binary" else grid.rounding,
            "min": (grid.min_code - quantization.zero_point).int().tolist(),
            "max": (grid.max_code - quantization.zero_point).int().tolist(),
            "after": [step.name for step in self._before.steps],
        }
        return json.dumps(facts)

    def forward(self, x: Tensor) -> Tensor:
        return annotate(x, finn_datatype=self._datatype.name) if torch.onnx.is_in_onnx_export() else self.encode(x)


def _input_before(site: Site) -> str:
    index = next(index for index, constant in enumerate(site.constants) if constant is None)
    name, producer = site.input_names[index], site.producers[index]
    if name is not None:
        return name
    if producer is None or producer.next is not site or sum(constant is None for constant in producer.constants) != 1:
        raise shared_input()
    return _input_before(producer)


def shared_input() -> UnsupportedError:
    return UnsupportedError(
        "with `integer_input=True` the file takes one quantizer's integers, but the float input has other readers too.",
        "Quantize the input once, with a QuantIdentity, and hand that to all of them.",
    )
