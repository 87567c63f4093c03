"""Takes batches through a model a few layers at a time, quantized and in float side by side."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.isolation import bare
from core.graph.leaves import detach_layers, is_leaf
from core.graph.objects import contents
from core.graph.recording.execution import Values, arguments, evaluate, input_nodes, prune
from core.graph.recording.recorder import Recorder, function_name
from core.graph.recording.trace import close, listen
from core.graph.scripted import is_scripted
from core.nn import QuantLayer
from core.nn.layer import SLOTS
from core.ptq.batches import size_of
from core.ptq.transaction import quantizers_of
from core.quant.quantizers import TrackingQuantizer
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact, plain


class Route:
    """The graph of a live model for inputs of one shape. Its layers share the model's tensors and quantizers.

    A layer's node has `meta["turn"]`, which counts that layer's calls. Raises `TraceError` if the model cannot be
    recorded.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, is_replayed: bool) -> None:
        with _any_scales(model):
            recorder, result = listen(Recorder, model, inputs, lambda x: is_leaf(x, ()) or is_scripted(x))
            outputs = [x for x in map(plain, contents(result)) if isinstance(x, Tensor)]
            recorder.output(outputs)
            self.graph, self.reads_sizes, self.example = recorder.graph, recorder.reads_sizes, inputs
            prune(self.graph)
            detach_layers(self.graph)
            self.nodes = [node for node in self.graph.nodes if node.op != "placeholder"]
            self.last_use = {source: index for index, node in enumerate(self.nodes) for source in node.all_input_nodes}
            turns: Counter[Any] = Counter()
            for node in self.graph.find_nodes(op="call_module"):
                turns[node.target] += 1
                node.meta["turn"] = turns[node.target]
            if is_replayed:
                others = inputs.replace([x.flip(-1) if x.dim() else x for x in inputs.tensors])
                expected = [x for x in map(plain, contents(others.cloned().call(model))) if isinstance(x, Tensor)]
                if not all(map(close, Walk(self, others, quick=False).outputs(), expected)):
                    raise TraceError("a second run differs from the recorded one.", layer=type(model).__name__)


class Walk:
    """One batch on its way along a route. It holds only the values that later nodes need."""

    def __init__(
        self, route: Route, inputs: Inputs, originals: Mapping[int, Tensor] | None = None, quick: bool = True
    ) -> None:
        """With `originals`, the float model runs: no quantizers, and these values for the tensors of these ids.

        With `quick`, the last bits may differ from the model's.
        """
        self._is_quick = quick
        self.route, self._originals, self._position = route, originals, 0
        self.values: Values = dict(zip(input_nodes(route.graph), inputs.tensors, strict=True))

    def fork(self) -> "Walk":
        twin = copy.copy(self)
        twin.values = dict(self.values)
        return twin

    def steps(self, stop: int | None = None) -> Iterator[tuple[fx.Node, Any]]:
        """Runs the nodes before position `stop`, and gives each with its value."""
        nodes, last_use = self.route.nodes, self.route.last_use
        while self._position < (len(nodes) - 1 if stop is None else stop):
            node = nodes[self._position]
            self.values[node] = value = self._evaluate(node)
            for source in node.all_input_nodes:
                if last_use[source] == self._position:
                    del self.values[source]
            self._position += 1
            yield node, value

    def input_at(self, position: int) -> Any:
        for _ in self.steps(position):
            pass
        return self.values[self.route.nodes[position].all_input_nodes[0]]

    def outputs(self) -> list[Tensor]:
        for _ in self.steps():
            pass
        return [plain(self.values[node]) for node in leaves(self.route.nodes[-1].args)]

    def has_passed(self, position: int) -> bool:
        return self._position > position

    @property
    def size(self) -> int:
        held = [self.values[node] for node in self.values if node.op not in ("placeholder", "get_attr")]
        return size_of({id(x): x for x in map(exact, leaves(held)) if isinstance(x, Tensor)}.values())

    def _evaluate(self, node: fx.Node) -> Any:
        values = {source: self._laid_out(self.values[source], node) for source in node.all_input_nodes}
        if self._originals is None or node.op != "call_module" or is_scripted(node.meta["layer"]):
            return evaluate(node, values)
        layer = bare(node.meta["layer"])
        for members in (layer._parameters, layer._buffers):
            members.update({name: self._originals[id(x)] for name, x in members.items() if id(x) in self._originals})
        if isinstance(layer, QuantLayer):
            for slot in SLOTS:
                if hasattr(layer, slot):
                    setattr(layer, slot, None)
        args, kwargs = map_leaves(plain, arguments(node, values))
        return map_leaves(plain, layer(*args, **kwargs))

    def _laid_out(self, x: Any, reader: fx.Node) -> Any:
        """Convolutions and pools are quicker with the channels last. What depends on the layout gets the usual one."""
        if not self._is_quick or not isinstance(exact(x), Tensor):
            return x
        layer = reader.meta.get("layer")
        if isinstance(layer, nn.Conv2d) and x.dim() == 4:
            return x.contiguous(memory_format=torch.channels_last)
        is_view = callable(reader.target) and function_name(reader.target).startswith(("view", "as_strided"))
        return x.contiguous() if is_view or (layer is not None and is_scripted(layer)) else x


def routes_of(model: nn.Module, batches: Sequence[Inputs]) -> list[Route]:
    """Each batch's route. Raises `TraceError` if the model cannot be recorded."""
    small: dict[Any, Route | None] = {}  # a graph that reads no size can be had from a few samples
    sized: dict[Any, Route] = {}
    routes = []
    for inputs in batches:
        form = inputs.tree.names, repr(inputs.tree.constants), *[(x.dim(), x.dtype) for x in inputs.tensors]
        key = form, *[x.shape for x in inputs.tensors]
        if form not in small:
            small[form] = None
            with contextlib.suppress(TraceError):
                small[form] = Route(model, inputs.take(min(inputs.batch_size, 2)), is_replayed=True)
        route = small[form]
        if route is None or route.reads_sizes:
            route = sized[key] = sized.get(key) or Route(model, inputs, is_replayed=route is None)
        routes.append(route)
    return routes


@contextlib.contextmanager
def _any_scales(model: nn.Module) -> Iterator[None]:
    """Lets a model run that is not calibrated, and leaves it so."""
    waiting = [
        each
        for each in quantizers_of(model)
        if not (each.has_scale if isinstance(each, TrackingQuantizer) else each.calibrated)
    ]
    states = [copy.deepcopy(each.state_dict()) for each in waiting]
    try:
        with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
            for each in waiting:
                if isinstance(each, TrackingQuantizer):
                    each.assume_scale()
                else:
                    stack.enter_context(each.calibrating())
            yield
    finally:
        for each, state in zip(waiting, states, strict=True):
            each.load_state_dict(state)
