"""Records the torch calls of one run as an fx graph without side effects.

Nodes hold plain values: a QuantTensor and its `value` are one node. In-place calls are recorded in their out-of-place
form.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary
from torch.utils.weak import WeakIdKeyDictionary

from core._torch import base_of, version_of
from core.errors import TraceError
from core.graph import wrappers
from core.graph.notes import annotate, notes
from core.graph.recording.lines import model_line, numbers_nearby, traced_origin
from core.graph.recording.loops import shortened
from core.graph.runtime import on_a_copy
from core.nn import QuantLayer
from core.tensor import QuantTensor
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact

_SIZES = {"shape", "size", "numel", "nelement"}
_NO_SIZES = {"dim", "ndim", "ndimension", "element_size", "itemsize", "_version"}
VALUE_READS = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist", "numpy"}
VALUE_READS |= {"equal", "allclose", "is_nonzero"}
_USUAL_BATCHES = {8, 16, 32, 64, 128, 256}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


def mark(x: Tensor, name: str) -> None:
    """While a model is recorded, notes that `x` goes by `name`. Otherwise it does nothing."""
    if has_torch_function_unary(x) and type(x) is Tensor:
        handle_torch_function(mark, (x,), x, name)


class Recorder(TorchFunctionMode):
    """Listens to one run.

    Attributes:
        reads_sizes: Whether any size reached Python. If not, the graph holds for every size.
        suspect_sizes: Those on which the model may branch unseen, as in `len(x) == 64`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.scope: list[str] = []  # the paths of the modules that are running
        self.in_hook = self.reads_sizes = False
        self.suspect_sizes: set[int] = set()
        self._batch_size = 1
        self.marks: dict[str, fx.Node] = {}
        self._root = type(model).__name__
        self._paths = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
        self._known = WeakIdKeyDictionary()  # for each living tensor, its node and its version
        self._varying: set[fx.Node] = set()  # nodes that depend on the inputs' values
        self._ragged: set[fx.Node] = set()  # those whose shape may, too
        self._paused = False
        recorder = self

        class Recorded(QuantTensor):
            def _method(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                return recorder.call(function, (self, *args), kwargs)

        self._quant_tensor = Recorded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def input(self, name: str, tensor: Tensor) -> None:
        node = annotate(self.graph.placeholder("input"), name=name)
        if not self._varying and tensor.dim():
            self._batch_size = max(len(tensor), 1)
        self._varying.add(node)
        self._bind(tensor, node)

    def output(self, tensors: list[Tensor]) -> None:
        self.graph.output([self._node(tensor) for tensor in tensors])

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            return run(function, args, kwargs)
        with self._pause():
            return self._record(function, args, kwargs)

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is mark:
            self.marks[args[1]] = self._node(args[0])
            return None
        name = function_name(function)
        if name == "__setitem__":
            self._excuse_augmented_assignment(args[0], args[2])
        node_args, node_kwargs = map_leaves(self._node, (args, kwargs))
        first = exact(args[0]) if args else None
        version = version_of(first) if isinstance(first, Tensor) else None
        result = run(shortened(function, function, args), *map_leaves(wrappers.unwrap, (args, kwargs)))
        reads_values = name in VALUE_READS and self._among(self._varying, (node_args, node_kwargs))
        reads_count = name in (*_SIZES, "__len__") and self._among(self._ragged, node_args[:1])
        if (reads_values or reads_count) and not self.in_hook:
            cause = f"`{name}` takes a tensor's values into Python, and a graph cannot record what they decide there"
            raise self.error(cause, "Keep the computation in tensors, for example with `torch.where`.")
        if name in (*_SIZES, "__len__") and node_args[0].op != "get_attr":
            per_sample = max(result // self._batch_size, 1) if name == "__len__" else 1
            self.suspect_sizes |= numbers_nearby(name == "__len__", per_sample)
            self.suspect_sizes |= _USUAL_BATCHES if name == "__len__" else set()
        if name in _SIZES and node_args[0].op != "get_attr":
            return self._sizes(result, function, node_args, node_kwargs)
        node_kwargs.pop("out", None)
        if node_kwargs.get("inplace"):
            node_kwargs["inplace"] = False
        elif isinstance(first, Tensor) and version_of(first) != version:
            self._changed(first, function, node_args, node_kwargs)
            return result
        if not any(isinstance(exact(leaf), Tensor) for leaf in leaves(result)):
            return self._other_result(result, function, node_args, node_kwargs)
        node = self._add("call_function", function, node_args, node_kwargs, name.strip("_"))
        if self._selects_by_values(name, args, kwargs):
            self._ragged.add(node)
        return self._bind(result, node)

    def _changed(self, tensor: Tensor, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """`function` has changed `tensor` in place."""
        name = function_name(function)
        if args[0].op == "get_attr":
            remedy = "Change only the model's buffers, and only in training mode, or work on a clone."
            raise self.error(f"`{name}` changes `{args[0].target}` in place", remedy)
        pure = _out_of_place(function, name) or functools.partial(on_a_copy, function)
        self._bind(tensor, self._add("call_function", pure, args, kwargs, name.strip("_")))

    def _other_result(self, result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`function` has given something that holds no tensor, such as a type."""
        if function_name(function) not in _NO_SIZES and any(type(leaf) is int for leaf in leaves(result)):
            self.reads_sizes |= any(isinstance(x, fx.Node) and x.op != "get_attr" for x in leaves(args))
        return result

    def call_layer(self, path: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return forward(*args, **kwargs)
        with self._pause():
            if any(isinstance(x, nn.utils.rnn.PackedSequence) for x in (*args, *kwargs.values())):
                raise self.error("a packed sequence's shape depends on its lengths' values", "Pass the padded batch.")
            bound = inspect.signature(forward).bind(*args, **kwargs)
            node_args, node_kwargs = map_leaves(self._node, (bound.args, bound.kwargs))
            node = self._add("call_module", path, node_args, node_kwargs, "layer")
            annotate(node, name=path or self._root, layer=layer)
            args, kwargs = map_leaves(wrappers.unwrap, (args, kwargs))
            forward = shortened(layer, forward, args)
            if isinstance(layer, QuantLayer):  # as one torch call, so that its many small ones do not come through here
                return self._bind(handle_torch_function(functools.partial(forward, *args, **kwargs), ()), node)
            return self._bind(forward(*args, **kwargs), node)

    def error(self, cause: str, remedy: str, line: str | None = None) -> TraceError:
        layer = next(filter(None, reversed(self.scope)), self._root)
        return TraceError(f"{cause} ({line or model_line()}).", remedy, layer)

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, name: str) -> fx.Node:
        node = self.graph.create_node(op, target, tuple(args), kwargs, name=name)
        scope = ".".join(filter(None, [*self.scope[-1:], traced_origin().get("scope")]))
        annotate(node, name=".".join(filter(None, [scope, name])), scope=scope, line=model_line())
        for marked in (self._varying, self._ragged):
            if self._among(marked, (args, kwargs)):
                marked.add(node)
        return node

    @staticmethod
    def _among(nodes: set[fx.Node], arguments: Any) -> bool:
        return any(isinstance(leaf, fx.Node) and leaf in nodes for leaf in leaves(arguments))

    def _selects_by_values(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        deciding: list[Any] = []
        if name in _SHAPED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1):
            deciding = leaves((args, kwargs))
        elif name == "__getitem__":
            deciding = [index for index in leaves(args[1]) if isinstance(index, Tensor) and index.dtype == torch.bool]
        elif name == "repeat_interleave":
            deciding = leaves((args[1:], kwargs))
        return self._among(self._varying, map_leaves(self._node, deciding))

    def _node(self, value: Any) -> Any:
        """What stands for `value` in a node's arguments."""
        value = exact(value)
        if isinstance(value, wrappers.Wrapper):
            return wrappers.node_of(value) or wrappers.unwrap(value)
        if not isinstance(value, Tensor):
            return value
        if value not in self._known:
            constant = self.graph.create_node("get_attr", self._paths.get(id(value), "constant"))
            annotate(constant, name=constant.target, value=value.detach(), line=model_line())
            annotate(constant, is_state=id(value) in self._paths, is_parameter=isinstance(value, nn.Parameter))
            self._bind(value, constant)
        node, version = self._known[value]
        if version_of(value) != version and not self._keeps_changes_to(value):
            remedy = "Use the out-of-place form, or assign to the tensor itself, as in `x[:, 0] = y`."
            raise self.error("a tensor is read after it was changed in place through another view", remedy)
        return node

    def _keeps_changes_to(self, tensor: Tensor) -> bool:
        """Whether the graph changes this tensor in place wherever the model does."""
        return False

    def _bind(self, result: Any, node: fx.Node) -> Any:
        """Makes `node` the source of `result`, and returns what the model should go on with."""
        if isinstance(result, tuple | list):
            self.reads_sizes |= node.op == "call_function"  # `split` and `unbind` count by a size
            items = []
            for index, item in enumerate(result):
                part = self._add("call_function", operator.getitem, (node, index), {}, "getitem")
                notes(part).name = f"{notes(node).name}[{index}]"
                items.append(self._bind(item, part))
            return type(result)(items) if type(result) in (tuple, list) else result
        if type(result) is dict:
            parts = {key: self._add("call_function", operator.getitem, (node, key), {}, "getitem") for key in result}
            return {key: self._bind(result[key], part) for key, part in parts.items()}
        tensor = exact(result)
        if isinstance(tensor, Tensor):
            self._known[tensor] = node, version_of(tensor)
            if tensor.dim() == 0:
                self._ragged.discard(node)
        return self._quant_tensor(tensor, result.grid, result._dtype) if isinstance(result, QuantTensor) else result

    def _sizes(self, result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def measured(value: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            node = annotate(self.graph.call_function(function, tuple(args), kwargs), is_size=True)
            return wrappers.wrap(value, node, model_line)

        self.reads_sizes = True
        if isinstance(result, torch.Size):
            return torch.Size([measured(size, Tensor.size, (args[0], dim), {}) for dim, size in enumerate(result)])
        return measured(result, function, args, kwargs)

    def _excuse_augmented_assignment(self, target: Any, value: Any) -> None:
        """`x[i] += y` changes `x` through a view, and then assigns that view to the same place."""
        if isinstance(target, Tensor) and isinstance(value, Tensor) and target in self._known:
            (node, version), base = self._known[target], base_of(target)
            if base_of(value) is (target if base is None else base) and version_of(target) == version + 1:
                self._bind(target, node)


def function_name(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "__get__" and isinstance(function.__self__, property):  # type: ignore[attr-defined]
        return function_name(function.__self__.fget)  # type: ignore[attr-defined, arg-type]
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function or an unbound Tensor method, whose `self` may be a QuantTensor."""
    if function is not operator.getitem and any(isinstance(leaf, QuantTensor) for leaf in leaves((args, kwargs))):
        return QuantTensor.__torch_function__(function, (), args, kwargs)
    return function(*args, **kwargs)


def _out_of_place(function: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    stem = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    owners = [Tensor] if getattr(Tensor, name, None) is function else [F, torch]
    return next((getattr(owner, stem) for owner in owners if hasattr(owner, stem) and stem != name), None)
