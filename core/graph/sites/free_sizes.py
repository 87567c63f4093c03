"""Checks that a trace holds at other sizes of the dimensions that the user has set free, such as a length."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from core._options import is_whole, suggestion
from core.errors import ConfigError, TraceError
from core.graph.inputs import Inputs
from core.graph.notes import notes
from core.graph.recording.differences import first_difference, line_near
from core.graph.recording.execution import Values, evaluate, execute
from core.graph.recording.lines import failing_line
from core.graph.recording.recorder import function_name
from core.graph.recording.replay import outline_at, without_hooks
from core.graph.recording.trace import Trace, close, record
from core.graph.runtime import GuardError
from core.graph.wrappers import guard
from core.tensor.quant_tensor import is_tensor, plain

Axes = tuple[dict[int, str], ...]  # for each input, the names of its free dimensions
_FAR = 4096  # a branch is looked for up to this size
_FORM = 'Pass a dict such as `{"x": {2: "height", 3: "width"}}`.'
_REMEDY = "Compute it from `x.shape`, without a branch, or leave this dimension out of `dynamic_axes`."


@attrs.frozen
class FreeSizes:
    """What was found. `examples` are inputs of other sizes, and `moving` the nodes whose shapes change with them."""

    axes: Axes = ()
    examples: Sequence[Inputs] = ()
    moving: Collection[fx.Node] = ()
    cautions: Sequence[str] = ()


def named_axes(asked: Any, trace: Trace, has_batch: bool) -> Axes:
    """`asked` is as for `torch.onnx.export`, by the inputs' names or places. Outputs, and the batch, follow anyway."""
    example = trace.example
    names, axes = example.tree.names, tuple(dict[int, str]() for _ in example.tensors)
    if not isinstance(asked, Mapping):
        raise ConfigError(f"`dynamic_axes` cannot be {asked!r}.", _FORM)
    for key, dims in asked.items():
        if key in trace.outputs.names:
            continue
        if key not in (*names, *range(len(names))):
            raise ConfigError(f"`dynamic_axes` names {key!r}, which is no input.", suggestion(str(key), names))
        index = names.index(key) if isinstance(key, str) else key
        x = example.tensors[index]
        dims = {dim: f"{names[index]}_{dim}" for dim in dims} if isinstance(dims, list | tuple) else dims
        if not isinstance(dims, Mapping) or not all(isinstance(name, str) and name for name in dims.values()):
            raise ConfigError(f"`dynamic_axes` cannot give it {dims!r}.", _FORM, names[index])
        for dim, name in dims.items():
            if not is_whole(dim) or not -x.dim() <= dim < x.dim():
                raise ConfigError(f"it has no dimension {dim!r}, with the shape {tuple(x.shape)}.", _FORM, names[index])
            if dim % x.dim() or not (has_batch and example.batched[index]):
                axes[index][dim % x.dim()] = name
    return axes


def free_sizes(trace: Trace, axes: Axes, handled: tuple[type, ...]) -> FreeSizes:
    """Tries each named size on its own. Raises, naming the line, if `forward` fixes it or branches on it."""
    guarded, sizes = record(trace.model, trace.example, handled).graph, _sizes(trace.example, axes)
    search = _Search(trace, guarded, axes, handled)
    for name, size in sizes.items():
        search.vary(name, size)
        search.look_far({name: size})
    if len(sizes) > 1:
        search.look_far(sizes)
    for node in trace.graph.nodes:
        is_pool = callable(node.target) and "pool" in function_name(node.target)
        if is_pool and len(node.all_input_nodes) > 1 and node.all_input_nodes[0] in search.moving:
            cause = f"a pool's window comes from a size, and ONNX needs a fixed one ({line_near(node)})."
            raise TraceError(cause, "For a whole image, use `F.adaptive_avg_pool2d(x, 1)`.", notes(node).name)
    return FreeSizes(axes, search.examples, search.moving, search.cautions)


class _Search:
    def __init__(self, trace: Trace, guarded: fx.Graph, axes: Axes, handled: tuple[type, ...]) -> None:
        self._trace, self._guarded, self._axes, self._handled = trace, guarded, axes, handled
        self.examples: list[Inputs] = []
        self.moving: set[fx.Node] = set()
        self.cautions: list[str] = []
        self._shapes = self._replayed(trace.example)[1]

    def _error(self, cause: str) -> TraceError:
        return TraceError(f"{cause}.", _REMEDY, type(self._trace.model).__name__)

    def vary(self, name: str, size: int) -> None:
        """One size of each kind: odd and even ones take different ways through pools."""
        kinds = [size + 1, size - 1], [size // 2, size - 32, size - 8], [2 * size, size + 32, size + 8], [1]
        count, failures = len(self.examples), list[str]()
        for kind in kinds:
            for other in (each for each in kind if each > 1 or kind == [1]):
                if (failure := self._attempt(name, other)) is None:
                    break
                failures.append(failure)
        if len(self.examples) == count:
            raise self._error(f"`forward` fixes `{name}` at {size}: {failures[0]}")

    def look_far(self, sizes: Mapping[str, int]) -> None:
        """Records a run without data, at a large multiple of these sizes."""
        far, name = {name: size * math.ceil(_FAR / size) for name, size in sizes.items()}, "` and `".join(sizes)

        def recording(inputs: Inputs) -> fx.Graph:
            try:
                return record(without_hooks(self._trace.model), inputs, self._handled).graph
            except GuardError as error:
                self._note_guard(error, f"`{name}` is large")
                raise

        graph = outline_at(recording, _resized(self._trace.example, self._axes, far, "meta"))
        if graph is not None and (turn := _other_turn(self._guarded, graph)) is not None:
            raise self._error(f"`forward` goes another way when `{name}` is large ({line_near(turn)})")

    def _note_guard(self, error: Exception, when: str) -> None:
        """What `quantize` returned raises at a branch, and cannot tell whether the float model would have."""
        if isinstance(error, GuardError):
            self.cautions.append(f"the file does not check its sizes, and when {when}, {error.cause}")

    def _attempt(self, name: str, size: int) -> str | None:
        """Why the file cannot take this size, if it says so itself by failing."""
        inputs = _resized(self._trace.example, self._axes, {name: size})
        try:
            expected = self._trace.run_model(inputs)
        except Exception as error:
            if size > 1:
                self._note_guard(error, f"`{name}` is {size}")
            return f"at {size}, it fails with {type(error).__name__}: {error} ({failing_line(error)})"
        found, shapes = self._replayed(inputs)
        if found is not None and len(found) == len(expected) and all(map(close, found, expected)):
            self.examples.append(inputs)
            self.moving.update(node for node, shape in shapes.items() if shape != self._shapes[node])
            return None
        other = record(self._trace.model, inputs, self._handled).graph
        node = _other_turn(self._guarded, other) or first_difference(self._guarded, other)
        cause = f"at {size}, it takes other steps ({'unknown line' if node is None else line_near(node)})"
        if found is not None and size > 1:
            raise self._error(f"`forward` fixes `{name}` or branches on it: {cause}")
        self.cautions.append(f"the file does not take every `{name}` that the model does: {cause}.")
        return cause

    def _replayed(self, inputs: Inputs) -> tuple[list[Tensor] | None, dict[fx.Node, torch.Size]]:
        shapes: dict[fx.Node, torch.Size] = {}

        def noting(node: fx.Node, values: Values) -> Any:
            value = evaluate(node, values)
            shapes.update({x: values[x].shape for x in node.all_input_nodes if is_tensor(values[x])})
            return value

        try:
            return [plain(y) for y in execute(self._trace.graph, inputs.cloned().tensors, noting).outputs()], shapes
        except (RuntimeError, IndexError, ValueError):
            return None, shapes


def _other_turn(a: fx.Graph, b: fx.Graph) -> fx.Node | None:
    """The first branch on a size that went the other way."""
    guards = (graph.find_nodes(op="call_function", target=guard) for graph in (a, b))
    pairs = zip(*guards, strict=False)
    return next((x for x, y in pairs if (x.args[3], notes(x).line) != (y.args[3], notes(y).line)), None)


def _sizes(example: Inputs, axes: Axes) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for argument, x, named in zip(example.tree.names, example.tensors, axes, strict=True):
        for dim, name in named.items():
            if x.shape[dim] < 2:
                raise ConfigError(f"its `{name}` is {x.shape[dim]}.", "Pass an example with 2 or more.", argument)
            if sizes.setdefault(name, x.shape[dim]) != x.shape[dim]:
                cause = f"`{name}` is {x.shape[dim]} here, and {sizes[name]} elsewhere."
                raise ConfigError(cause, "Give sizes that differ different names.", argument)
    return sizes


def _resized(example: Inputs, axes: Axes, sizes: Mapping[str, int], device: str = "cpu") -> Inputs:
    """The example's values, cut short or repeated."""
    tensors = [x.to(device) for x in example.tensors]
    for index, named in enumerate(axes):
        for dim in (dim for dim, name in named.items() if name in sizes):
            places = torch.arange(sizes[named[dim]], device=device) % tensors[index].shape[dim]
            tensors[index] = tensors[index].index_select(dim, places)
    return example.replace(tensors)
