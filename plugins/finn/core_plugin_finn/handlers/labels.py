"""A final argmax or top-k, which FINN builds as a LabelSelect layer on integers."""

import operator
from typing import Any

import torch
from torch import Tensor

from core import UnsupportedError
from core.backend import Site, torch_functions
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.operand import EXACT, Operand, WithIntegers
from core_plugin_finn.placeholders import labels
from core_plugin_finn.streams import Stream, common_step
from core_plugin_finn.tail import Tail
from core_plugin_finn.ties import TOPK

_ARGSORT = torch_functions("argsort")
_INDEXING = (operator.getitem, *torch_functions("__getitem__"))
_ONE_GRID = (
    "Give the last layer an `IntBias` or none, power-of-two scales or one scale, and no batch norm. Or quantize the "
    "scores with one scale, as `QuantIdentity(Int(8))` does."
)


class LabelHandler(StreamHandler):
    """Where the integers cannot be ranked as the model's values are, the host ranks those.

    Attributes:
        count: How many labels the hardware gives. None if the host does.
    """

    handled_layer = (*torch_functions("argmax argmin max min"), *TOPK, *_ARGSORT)
    gives_way_for = handled_layer
    takes_tuples = True

    def lower(self, site: Site, *operands: Operand) -> Stream:
        if len(site.constants) > 1:
            remedy = "Use `clamp` for a bound, and join branches by adding or concatenating them."
            raise UnsupportedError("FINN has no layer for the larger or smaller of two tensors.", remedy)
        (operand,) = operands
        self.leave_rest_to_host("FINN gives labels only at its end", "End the model here. To pool, use a max pool.")
        self.count = self._count(site)
        if self.count is None:
            message = "it runs in software: the hardware gives only the indices of a vector's largest values."
            self.warn(message, "Return only `argmax(1)` or `topk(k).indices` of (batch, classes), or accept that.")
        elif not _make_comparable(operand):
            self.count = None
            self.warn("it runs in software, since the classes' scores do not lie on one grid.", _ONE_GRID)
        if site.function in TOPK:
            message = "among equal scores the file takes the lowest index first, and `topk` takes them in any order."
            self.warn(message, "Write `argsort(1, descending=True, stable=True)[:, :k]` for the same order in PyTorch.")
            self.manager._has_warned_of_ties = True
        return operand.stream

    def compute(self, *tensors: Tensor) -> Tensor:
        return tensors[0] if self.count is None else labels(tensors[0], k=self.count)

    def ending(self) -> Tail | None:
        if self.count is not None:
            return None
        place: Any = "host" if self.stream.wire.whole else "hardware"
        return self.scale_output(self.stream, self.site.call, self.site.input_shapes[0], place)

    def decode(self, result: Tensor) -> Any:
        if self.in_software or not self.operands or self.count is None:
            return super().decode(result)
        if (shape := self.last_site.output_shape) is None:  # nothing reads the values, which come first
            return (result.reshape(self.last_site.users[0].output_shape or ()),) * 2
        return result if result.shape == shape else result.reshape(shape)

    def _count(self, site: Site) -> int | None:
        """Tries the call itself on one row of distinct scores, which covers every way to spell its options."""
        shape = site.input_shapes[0]
        is_pair = site.output_shape is None
        if len(shape) != 2 or shape[0] != 1 or (is_pair and {user.args[1] for user in site.users} != {1}):
            return None
        scores = torch.arange(shape[1]).roll(shape[1] // 2).float().unsqueeze(0)
        found = site.call(scores)[1] if is_pair else site.call(scores)
        if found.is_floating_point() or site.kwargs.get("sorted") is False:
            return None
        cut = site.next if site.function in _ARGSORT else None
        if cut is not None and cut.is_a(*_INDEXING) and _are_first(cut.call(found), scores):
            if cut.users:
                return None
            self.absorb(cut)
            return cut.output_shape.numel() if cut.output_shape else 1
        is_end = not any(each.users for each in (site.users if is_pair else [site]))
        return int(found.numel()) if is_end and _are_first(found, scores) else None


def _are_first(indices: Tensor, scores: Tensor) -> bool:
    return indices.numel() > 0 and torch.equal(indices.flatten(), labels(scores, k=indices.numel())[0])


def _make_comparable(operand: Operand) -> bool:
    """Makes the wire's integers rank as the model's values do, if whole factors and terms can."""
    if operand.grid is not None and operand.grid.per_tensor:
        operand.to_multiples()
    wire = operand.stream.wire
    affine = operand.stream.affine() if wire.whole else None
    if affine is None or not affine[0].all() or (step := common_step(affine[0].split(1))) is None:
        return False
    factors, exact_terms = (
        (affine[0] / step).round(),
        (affine[1] - (affine[1][0] if operand.stream.steps else 0)) / step,
    )
    terms = exact_terms.round()
    reach = torch.maximum(-wire.low, wire.high) * factors.abs() + terms.abs()
    if not torch.allclose(exact_terms, terms, rtol=2e-7, atol=0) or reach.max() >= EXACT:
        return False
    operand.multiply(factors)
    if (terms != terms[0]).any():
        operand.nodes.append(WithIntegers(torch.add, terms))
    return True
