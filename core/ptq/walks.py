"""Takes batches through a model a few layers at a time, quantized and in float side by side."""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.isolation import bare
from core.graph.leaves import is_leaf
from core.graph.notes import notes
from core.graph.objects import contents
from core.graph.randomness import kept_random_state
from core.graph.recording.execution import Execution, Values, arguments, evaluate, execute, input_nodes, prune
from core.graph.recording.recorder import Recorder, function_name
from core.graph.recording.trace import close, finished, listen
from core.graph.scripted import is_scripted
from core.nn import QuantLayer
from core.nn.composite import QuantProjection
from core.nn.layer import slots_of
from core.ptq.batches import size_of
from core.ptq.outputs import float_tensors
from core.quant.provisional import provisional_scales
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact, is_tensor, plain


class Route:
    """The graph of a live model for inputs of one shape. Its layers share the model's tensors and quantizers.

    Raises `TraceError` if the model cannot be recorded.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, is_replayed: bool) -> None:
        with provisional_scales(model, keep=False), kept_random_state():
            recorder, result = listen(Recorder, model, inputs, lambda x: is_leaf(x, ()) or is_scripted(x))
            tensors, proper = _tensors_in(result), set(map(id, float_tensors(result)))
            self.graph, self.example = finished(recorder, tensors), inputs
            is_state = [bool(proper) and id(plain(x)) not in proper for x in tensors]
            del result, tensors
            prune(self.graph)  # of its guards: a route serves the shape that it was recorded on
            self.reads_sizes = recorder.reads_sizes
            self.nodes = [node for node in self.graph.nodes if node.op != "placeholder"]
            turns: Counter[Any] = Counter()
            for node in self.graph.find_nodes(op="call_module"):
                turns[node.target] += 1
                notes(node).turn = turns[node.target]
            if is_replayed:
                others = inputs.replace([x.flip(-1) if x.dim() else x for x in inputs.tensors])
                expected = _tensors_in(others.cloned().call(model))
                if not all(map(close, map(plain, execute(self.graph, others.tensors).outputs()), expected)):
                    raise TraceError("a second run differs from the recorded one.", layer=type(model).__name__)
        # A walk would otherwise keep every layer's part of a cache of keys and values.
        (output,) = self.graph.find_nodes(op="output")
        output.args = ([node for node, flag in zip(output.args[0], is_state, strict=True) if not flag],)


class Walk(Execution):
    """One batch on its way along a route. It picks quick memory layouts, so its last bits may differ."""

    def __init__(self, route: Route, inputs: Inputs, originals: Mapping[int, Tensor] | None = None) -> None:
        """With `originals`, the float model runs: no quantizers, and these values for the tensors of these ids."""
        given = dict(zip(input_nodes(route.graph), inputs.tensors, strict=True))
        super().__init__(route.nodes, given, functools.partial(_evaluate, originals))

    def input_at(self, position: int) -> Any:
        return self.run(position)[self.nodes[position].all_input_nodes[0]]

    @property
    def size(self) -> int:
        held = [self.values[node] for node in self.values if node.op not in ("placeholder", "get_attr")]
        return size_of({id(x): x for x in map(exact, leaves(held)) if isinstance(x, Tensor)}.values())


def _evaluate(originals: Mapping[int, Tensor] | None, node: fx.Node, values: Values) -> Any:
    values = {source: _laid_out(values[source], node) for source in node.all_input_nodes}
    if originals is None or node.op != "call_module" or is_scripted(notes(node).layer):
        return evaluate(node, values)
    layer = as_it_was(notes(node).layer, originals)
    for slot in slots_of(layer) if isinstance(layer, QuantLayer) else ():
        setattr(layer, slot, None)
    args, kwargs = map_leaves(plain, arguments(node, values))
    return map_leaves(plain, layer(*args, **kwargs))


def as_it_was(layer: nn.Module, originals: Mapping[int, Tensor]) -> nn.Module:
    layer = bare(layer)
    for members in (layer._parameters, layer._buffers):
        members.update({name: originals[id(x)] for name, x in members.items() if id(x) in originals})  # type: ignore[misc]
    if isinstance(layer, QuantProjection):
        layer.borrow_from(as_it_was(layer.owner, originals))
    return layer


def _laid_out(x: Any, reader: fx.Node) -> Any:
    """Convolutions and pools are quicker with the channels last. What depends on the layout gets the usual one."""
    if not is_tensor(x):
        return x
    if isinstance(layer := notes(reader).layer, nn.Conv2d) and x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    is_view = callable(reader.target) and function_name(reader.target).startswith(("view", "as_strided"))
    return x.contiguous() if is_view or is_scripted(layer) else x


def _tensors_in(result: Any) -> list[Tensor]:
    return [x for x in map(plain, contents(result)) if isinstance(x, Tensor)]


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
