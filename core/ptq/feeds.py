"""Gives each layer's inputs in turn, after the layers before it were changed, and what they were in float."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from core._torch import BatchNorm
from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.notes import notes
from core.nn.composite import CompositeLayer
from core.nn.layer import Value
from core.nn.weighted import WeightedLayer
from core.ptq.batches import running
from core.ptq.ownership import reader_counts
from core.ptq.walks import Walk, routes_of
from core.tensor.quant_tensor import exact


class Feed(ABC):
    """The calibration data, as each layer sees it.

    Attributes:
        layers: The quantized layers with weights that the data reaches, by path, in the order in which they run.
    """

    layers: dict[str, WeightedLayer]

    def __init__(self, model: nn.Module, batches: Sequence[Inputs]) -> None:
        self.model, self.batches = model, batches
        self._holders = reader_counts(model)

    @abstractmethod
    def inputs(self, path: str) -> Iterator[tuple[Value, Tensor]]:
        """For each call of the layer: its quantized input, and the one that it should act as if it had."""

    def owns(self, tensor: Tensor | None) -> bool:
        """Whether this is a parameter that one layer alone reads, so that changing it changes nothing else."""
        return tensor is not None and self._holders[id(tensor)] == 1

    def norm_after(self, path: str) -> BatchNorm | None:
        """The batch norm that alone reads all of the layer's results."""
        return None


def feed_for(model: nn.Module, batches: Sequence[Inputs], cache_bytes: int) -> Feed:
    with contextlib.suppress(TraceError):
        return GraphFeed(model, batches, cache_bytes)
    return HookFeed(model, batches)


class GraphFeed(Feed):
    """Each batch waits in front of the layer, as far as the cache holds it. The others start again for each layer."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs], cache_bytes: int) -> None:
        super().__init__(model, batches)
        self._routes, self._cache_bytes = routes_of(model, batches), cache_bytes
        self._waiting: dict[int, tuple[Walk, Walk]] = {}
        self._nodes = [node for route in dict.fromkeys(self._routes) for node in route.nodes]
        paths = [str(node.target) for node in self._nodes if isinstance(notes(node).layer, WeightedLayer)]
        self.layers = {path: model.get_submodule(path) for path in paths}  # type: ignore[misc]
        self._originals = {id(x): x.detach().clone() for x in changeable(model)}
        self._holders = reader_counts(model, self._nodes)

    def inputs(self, path: str) -> Iterator[tuple[Value, Tensor]]:
        sizes = {index: sum(walk.size for walk in walks) for index, walks in self._waiting.items()}
        for index, (route, batch) in enumerate(zip(self._routes, self.batches, strict=True)):
            positions = [at for at, node in enumerate(route.nodes) if node.op == "call_module" and node.target == path]
            if not positions:
                continue
            walks = self._waiting.pop(index, None)
            if walks is None or walks[0].position > positions[0]:
                walks = Walk(route, batch), Walk(route, batch, self._originals)
            for position in positions:
                if position != positions[0]:  # what lies between the calls is not settled yet
                    walks = walks[0].fork(), walks[1].fork()
                with running(self.model, batch, index):
                    pair, layer = (walks[0].input_at(position), walks[1].input_at(position)), self.layers[path]
                    if pair[1].shape[layer.weight_layout.axis] != layer.weight_layout.inputs:
                        raise ValueError(f"`{path}` takes {layer.weight_layout.inputs} channels")
                if position == positions[0]:
                    sizes[index] = sum(walk.size for walk in walks)
                    if sum(sizes.values()) <= self._cache_bytes:
                        self._waiting[index] = walks
                    else:
                        del sizes[index]
                yield pair

    def norm_after(self, path: str) -> BatchNorm | None:
        layer_calls = [node for node in self._nodes if node.op == "call_module" and node.target == path]
        users = [user for node in layer_calls for user in node.users if not notes(user).is_size]
        norm = notes(users[0]).layer if users else None
        if not isinstance(norm, BatchNorm) or norm.running_mean is None:
            return None
        calls = {node for node in self._nodes if node.op == "call_module" and node.target == users[0].target}
        is_pair = set(users) == calls
        return norm if is_pair and len(users) == len(layer_calls) else None


class HookFeed(Feed):
    """For a model that cannot be recorded. It runs whole for each layer, and only the layer's own error is seen."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs]) -> None:
        super().__init__(model, batches)
        paths = {layer: path for path, layer in model.named_modules() if isinstance(layer, WeightedLayer)}
        runs = (self._run(index, [*paths], False) for index in range(len(batches)))
        self.layers = {paths[layer]: layer for run in runs for layer, _ in run}

    def inputs(self, path: str) -> Iterator[tuple[Value, Tensor]]:
        for index in range(len(self.batches)):
            for layer, x in self._run(index, [self.layers[path]], True):
                x = layer._enter(x)
                yield x if layer.input_quant is None else layer.input_quant(x), exact(x)

    def _run(self, index: int, layers: list[WeightedLayer], keeps: bool) -> list[tuple[WeightedLayer, Any]]:
        seen: list[tuple[WeightedLayer, Any]] = []

        def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append((layer, (*args, *kwargs.values())[0].clone() if keeps else None))

        with contextlib.ExitStack() as hooks, running(self.model, self.batches[index], index):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
            self.batches[index].cloned().call(self.model)
        return seen


def changeable(model: nn.Module) -> list[Tensor]:
    """The tensors that a method may change, apart from the quantizers' own."""
    layers = [module for module in model.modules() if isinstance(module, WeightedLayer | CompositeLayer | BatchNorm)]
    return list({id(x): x for layer in layers for x in (*layer.parameters(False), *layer.buffers(False))}.values())
