"""Sums and concatenations of branches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.nn import QuantCat, QuantEltwiseAdd
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.handlers.elementwise import SUMS, ElementwiseHandler
from core_plugin_finn.layout import channels_first, channels_last
from core_plugin_finn.operand import Operand, require_exact
from core_plugin_finn.streams import Stream, Wire, common_step

_SUBTRACTIONS = torch_functions("sub subtract __sub__")
_SHARE = "Use `{}(input_quant=Int(bits))`, which puts all its inputs on one grid."


class SumHandler(ElementwiseHandler):
    """With a constant, a sum is one more elementwise step."""

    handled_layer = (QuantEltwiseAdd, *SUMS)

    def lower(self, site: Site, *operands: Operand) -> Stream:
        if len(operands) == 1 and site.layer is None:
            return super().lower(site, *operands)
        if len(operands) == 1 or operands[0].shape != operands[1].shape:
            raise UnsupportedError("FINN adds only two branches of one shape.", "Add a constant with `+`.")
        try:
            scales = [operand.to_multiples() for operand in operands]
        except UnsupportedError as error:
            raise _unshared(site) or UnsupportedError(error.cause, _SHARE.format("QuantEltwiseAdd")) from None
        scales[1] = scales[1] * site.kwargs.get("alpha", 1) * (-1 if site.function in _SUBTRACTIONS else 1)
        scale = common_step(scales)
        if scale is None:
            cause = "its inputs have scales that are no multiples of one another, so their integers cannot be added."
            remedy = _SHARE.format("QuantEltwiseAdd") + " Or use power-of-two scales."
            raise _unshared(site) or UnsupportedError(cause, remedy)
        for operand, own in zip(operands, scales, strict=True):
            operand.multiply((own / scale).round())
        a, b = (operand.stream.wire for operand in operands)
        wire = Wire(low=a.low + b.low, high=a.high + b.high, gain=scale)
        require_exact(wire)
        return Stream(wire)

    def compute(self, *tensors: Tensor) -> Tensor:
        first, last = tensors[0], tensors[-1]
        return first if len(tensors) == 1 else channels_first(channels_last(first) + channels_last(last))


class CatHandler(StreamHandler):
    """Brings the parts to one scale if it can. If not, each keeps its own, which a quantizer after it can take."""

    handled_layer = (QuantCat, *torch_functions("cat concat concatenate"))

    def lower(self, site: Site, *operands: Operand) -> Stream:
        assert site.output_shape is not None
        counts = [operand.shape[1:2].numel() for operand in operands]
        if len(operands) != len(site.constants) or site.output_shape[1:2].numel() != sum(counts):
            raise UnsupportedError("FINN joins only branches, and only along their channels.", "Use `dim=1`.")
        try:
            scales = [operand.to_multiples() for operand in operands]
        except UnsupportedError as error:
            raise UnsupportedError(error.cause, _SHARE.format("QuantCat")) from None
        scale = common_step(scales) if all(len(own) == 1 for own in scales) else None
        if scale is not None:
            for operand, own in zip(operands, scales, strict=True):
                operand.multiply((own / scale).round())

        def joined(vectors: Sequence[Tensor]) -> Tensor:
            return torch.cat([vector.expand(count) for vector, count in zip(vectors, counts, strict=True)])

        wires = [operand.stream.wire for operand in operands]
        low, high = joined([wire.low for wire in wires]), joined([wire.high for wire in wires])
        datatype = wires[0].datatype if all(wire.datatype == wires[0].datatype for wire in wires) else None
        gain = joined(scales) if scale is None else scale
        binary = all(wire.binary for wire in wires)
        return Stream(Wire(low=low, high=high, gain=gain, datatype=datatype, binary=binary))

    def compute(self, *tensors: Tensor) -> Tensor:
        return tensors[0] if len(tensors) == 1 else channels_first(torch.cat([channels_last(x) for x in tensors], -1))


def _unshared(site: Site) -> UnsupportedError | None:
    """The refusal of a call that `core.quantize` does not take for a sum, and so gives no quantizer."""
    alpha, subtracts = site.kwargs.get("alpha", 1), site.function in _SUBTRACTIONS
    if alpha == 1 and not subtracts:
        return None
    what = "a subtraction" if alpha == 1 else f"a call with `alpha={alpha}`"
    remedy = f"Write it as `a + b * {-alpha if subtracts else alpha}`. `core.quantize` gives such a sum a shared scale."
    return UnsupportedError(f"FINN adds integers on one grid, and the inputs of {what} lie on none.", remedy)
