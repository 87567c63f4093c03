"""The range and the power of each channel, in the float model."""

from collections.abc import Collection, Hashable

import attrs
import torch
from torch import Tensor, fx

from core.graph.notes import notes
from core.nn.weighted import WeightedLayer
from core.ptq.walks import Walk

_SHARE_OF_MEAN = 0.01


@attrs.define
class Channels:
    """For each channel of a tensor, or each feature of a flattened one."""

    peak: Tensor
    sums: Tensor
    squares: Tensor
    count: int

    @property
    def power(self) -> Tensor:
        return self.squares / self.count

    @property
    def variance(self) -> Tensor:
        """With a small share of the power, so that it is above 0 for one sample too."""
        return (self.power - (1 - _SHARE_OF_MEAN) * (self.sums / self.count).square()).clamp(min=0)

    def divide(self, factors: Tensor) -> None:
        self.sums, self.squares = self.sums / factors, self.squares / factors.square()


class Survey:
    """Watches some calls, in any route of one model.

    Args:
        axes: The calls whose results are watched, each with the axis of its channels.
        readers: The calls of layers with weights whose inputs are watched.
    """

    def __init__(self, axes: dict[fx.Node, int], readers: Collection[fx.Node]) -> None:
        self._axes = {_key(node): axis for node, axis in axes.items()}
        self._readers = {_key(node) for node in readers}
        self._seen: dict[Hashable, Channels] = {}

    def result(self, node: fx.Node) -> Channels:
        return self._seen[_key(node), "result"]

    def input(self, node: fx.Node) -> Channels:
        return self._seen[_key(node), "input"]

    @property
    def is_finite(self) -> bool:
        return all(bool(each.squares.isfinite().all()) for each in self._seen.values())

    def observe(self, walk: Walk) -> None:
        for position, node in enumerate(walk.nodes):
            if node.op == "call_module":
                key, layer = _key(node), notes(node).layer
                if key in self._readers and isinstance(layer, WeightedLayer):
                    self._note((key, "input"), walk.input_at(position), layer.weight_layout.axis)
                result = dict(walk.steps(position + 1))[node]
                if key in self._axes:
                    self._note((key, "result"), result, self._axes[key])

    def _note(self, key: Hashable, x: Tensor, axis: int) -> None:
        x, axis = x.float()[None], axis % x.dim() + 1
        dims = [dim for dim in range(x.dim()) if dim != axis]
        peak, squares = torch.maximum(x.amax(dims), -x.amin(dims)), x.square().sum(dims)
        seen = self._seen.setdefault(key, Channels(peak, torch.zeros_like(squares), torch.zeros_like(squares), 0))
        seen.peak, seen.squares = torch.maximum(seen.peak, peak), seen.squares + squares
        seen.sums += x.sum(dims)
        seen.count += x.numel() // len(peak)


def _key(node: fx.Node) -> Hashable:
    return node.target, notes(node).turn
