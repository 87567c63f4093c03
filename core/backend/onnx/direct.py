"""Writes a graph of placeholders and a few plain operators without torch's exporter, which takes far longer.

The model runs on shapes alone, and each call becomes the nodes that the exporter would write. For any other call, the
whole model goes to the exporter.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core._torch import overriding
from core.backend.placeholders import LISTENING, PLACEHOLDER_MARK, Placeholder
from core.graph.recording.recorder import function_name
from core.graph.signatures import named_arguments
from core.tensor.nesting import leaves, map_leaves
from core.tensor.rules import torch_functions

BATCH = "batch"
OPSET = 18
_IR_VERSION = 10
_BATCH_SIZES = (2, 10_007)  # a dimension is the batch if it has both, and fixed if it stays the same
_QUERIES = {"shape", "size", "dim", "ndim", "numel", "dtype", "__len__"}
_ELEMENTWISE = {name: name.title() for name in ("relu", "sigmoid", "tanh", "add", "sub", "mul", "div")}
_RESHAPES = torch_functions("reshape view flatten")
_KNOWN = {*torch_functions(" ".join(_ELEMENTWISE)), *_RESHAPES, torch.cat, F.avg_pool2d, F.hardtanh, F.batch_norm}
_KNOWN |= {F.dropout, Tensor.permute}
_RESULTS = weakref.WeakKeyDictionary[Any, dict[str, Any]]()  # of each placeholder by its call, as meta kernels are slow


class _Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


def write_directly(model: nn.Module, example: Sequence[Tensor], batched: Sequence[bool]) -> ir.Model | None:
    """The graph of `model(inputs)`, or None if it needs torch's exporter. That also explains any error."""
    try:
        runs = [_Listener(model, example, batched, size) for size in _BATCH_SIZES[: 1 + any(batched)]]
        return _Writer(model, runs[0], runs[-1]).model
    except Exception:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise NotImplementedError


class _Listener(TorchFunctionMode):
    """The calls of one run on the meta device."""

    def __init__(self, model: nn.Module, example: Sequence[Tensor], batched: Sequence[bool], size: int) -> None:
        super().__init__()
        shapes = [(size, *x.shape[1:]) if flag else x.shape for x, flag in zip(example, batched, strict=True)]
        self.inputs = [x.new_empty(shape, device="meta") for x, shape in zip(example, shapes, strict=True)]
        self.calls: list[_Call] = []
        self._is_stuck = False  # in case a handler catches the error
        token = LISTENING.set(True)
        try:
            with overriding("is_exporting", True), self:
                self.outputs = model(tuple(self.inputs))
        finally:
            LISTENING.reset(token)
        _require(not self._is_stuck)
        self.places = {id(x): index for index, x in enumerate((*self.inputs, *(call.result for call in self.calls)))}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_placeholder = kwargs or {}, isinstance(func, Placeholder)
        if not is_placeholder and function_name(func) in _QUERIES:
            return func(*args, **kwargs)
        self._is_stuck |= not (is_placeholder or func in _KNOWN) or bool(kwargs.get("inplace"))
        _require(not self._is_stuck)
        call = map_leaves(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, (args, kwargs))
        results, key = _RESULTS.setdefault(func, {}) if is_placeholder else {}, repr(call)
        if key not in results:
            given = map_leaves(lambda x: x.to("meta") if isinstance(x, Tensor) else x, (args, kwargs))
            result = (func.body if is_placeholder else func)(*given[0], **given[1])
            results[key] = None if func in _RESHAPES and result is given[0][0] else result
        if (result := results[key]) is None:  # a `flatten` with nothing to do
            return args[0]
        self.calls.append(_Call(func, args, kwargs, result.new_empty(result.shape)))
        return self.calls[-1].result


class _Writer:
    """`other` is the run at the second batch size, or `run` again."""

    def __init__(self, module: nn.Module, run: _Listener, other: _Listener) -> None:
        self._graph = graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main_graph")
        self.model, self._counts = ir.Model(graph, ir_version=_IR_VERSION), Counter[str]()
        self._values: dict[int, ir.Value] = {}
        for index, (x, again) in enumerate(zip(run.inputs, other.inputs, strict=True)):
            graph.inputs.append(self._bind(x, again, ir.Value(name=f"inputs_{index}")))
        for name, x in itertools.chain(module.named_parameters(), module.named_buffers()):
            constant = ir.Value(name=name, const_value=ir.tensor(x.detach().contiguous(), name=name))
            graph.register_initializer(self._bind(x, x, constant))
        for call, twin in zip(run.calls, other.calls, strict=True):
            _require(_pattern(run, call) == _pattern(other, twin))
            shape = _shape(call.result, twin.result)
            stem, node = self._placeholder(call) if isinstance(call.function, Placeholder) else self._plain(call, shape)
            name = f"{stem}_{self._counts[stem]}" if self._counts[stem] else stem
            node.name, node.outputs[0].name, self._counts[stem] = f"node_{name}", name, self._counts[stem] + 1
            self._bind(call.result, twin.result, node.outputs[0])
        graph.outputs.extend(self._values[id(y)] for y in run.outputs)

    def _bind(self, x: Tensor, twin: Tensor, value: ir.Value) -> ir.Value:
        value.dtype, value.shape = ir.tensor_adapters.from_torch_dtype(x.dtype), ir.Shape(_shape(x, twin))
        self._values[id(x)] = value
        return value

    def _node(self, op_type: str, inputs: Sequence[Any], domain: str = "", /, **attributes: Any) -> ir.Node:
        values = [self._values[id(x)] if isinstance(x, Tensor) else x for x in inputs]
        self._graph.append(node := ir.node(op_type, values, attributes, domain=domain))
        return node

    def _constant(self, value: Any, dtype: ir.DataType) -> ir.Value:
        return self._node("Constant", [], value=ir.tensor(value, dtype=dtype)).outputs[0]

    def _placeholder(self, call: _Call) -> tuple[str, ir.Node]:
        placeholder, (inputs, attributes) = call.function, call.function.split(call.args, call.kwargs)
        node = self._node(placeholder.op_type, inputs, placeholder.domain, **map_leaves(_attribute, attributes))
        node.metadata_props[PLACEHOLDER_MARK] = "1"
        if placeholder.domain:
            versions = self._graph.opset_imports
            versions[placeholder.domain] = max(versions.get(placeholder.domain, 1), placeholder.version)
        return "_symbolic", node

    def _plain(self, call: _Call, shape: list[Any]) -> tuple[str, ir.Node]:
        """The stem of the name that torch gives the result, and the node that writes it."""
        function, args, kwargs, _ = call
        name, tensors = function_name(function), [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        _require(all(x.dtype == torch.float32 for x in (*tensors, call.result)))  # so that none is promoted
        if name in _ELEMENTWISE:
            _require(len(args) == len(tensors) == (2 if len(name) == 3 else 1) and kwargs in ({}, {"inplace": False}))
            return name, self._node(_ELEMENTWISE[name], tensors)
        _require(not kwargs or name not in ("permute", "reshape", "view"))
        if function in _RESHAPES:
            given: Any = leaves(args[1:]) if name != "flatten" and len(leaves(args[1:])) == len(shape) else shape
            shape = [-1 if asked == -1 else size for asked, size in zip(given, shape, strict=True)]
            return "view", self._node("Reshape", [args[0], self._sizes(shape)], allowzero=1)
        if function is Tensor.permute:
            return name, self._node("Transpose", tensors, perm=[dim % len(shape) for dim in leaves(args[1:])])
        given = named_arguments(function, args, kwargs)
        if function is F.dropout:
            _require(not given["training"])
            return "clone", self._node("Identity", tensors)
        if function is torch.cat:
            _require(len(tensors) > 1 and all(x.numel() for x in tensors))
            return name, self._node("Concat", tensors, axis=given.get("dim", 0))
        if function is F.hardtanh:
            bounds = [self._constant(given[end], ir.DataType.FLOAT) for end in ("min_val", "max_val")]
            return name, self._node("Clip", [*tensors, *bounds])
        if function is F.batch_norm:
            _require(len(tensors) == 5 and not given["training"])
            inputs = [given[each] for each in ("input", "weight", "bias", "running_mean", "running_var")]
            options = {"training_mode": 0, "momentum": 1.0 - given["momentum"], "epsilon": given["eps"]}
            return name, self._node("BatchNormalization", inputs, **options)
        _require(len(shape) == 4 and not given.get("ceil_mode") and not given.get("divisor_override"))
        sizes = given["kernel_size"], given.get("stride") or given["kernel_size"], given.get("padding", 0)
        kernel, strides, pads = ((leaves(each) * 2)[:2] for each in sizes)
        options = {"count_include_pad": int(given.get("count_include_pad", True)), "ceil_mode": 0, "pads": pads * 2}
        options |= {"auto_pad": "NOTSET", "strides": strides, "kernel_shape": kernel}
        return name, self._node("AveragePool", tensors, **options)

    def _sizes(self, shape: list[Any]) -> ir.Value:
        parts = [self._batch_size() if size == BATCH else self._constant([size], ir.DataType.INT64) for size in shape]
        return self._node("Concat", parts, axis=0).outputs[0]

    def _batch_size(self) -> ir.Value:
        if not self._counts[BATCH]:
            read = ir.node(
                "Shape", [next(x for x in self._graph.inputs if BATCH in (x.shape or ()))], {"end": 1, "start": 0}
            )
            self._graph.insert_before(self._graph[0], [read, ir.node("Squeeze", read.outputs)])
        self._counts[BATCH] += 1
        inputs = self._graph[1].outputs[0], self._constant([-1], ir.DataType.INT64)
        return self._node("Reshape", inputs, allowzero=0).outputs[0]


def _pattern(run: _Listener, call: _Call) -> Any:
    """What must not change with the batch size: the function, where its tensors come from, and its options."""
    given = leaves((call.args, call.kwargs))[: 1 if call.function in _RESHAPES else None]
    return call.function, [("at", run.places.get(id(x), id(x))) if isinstance(x, Tensor) else x for x in given]


def _shape(x: Tensor, twin: Tensor) -> list[Any]:
    pairs = list(zip(x.shape, twin.shape, strict=True))
    _require(all(a == b or (a, b) == _BATCH_SIZES for a, b in pairs))
    return [a if a == b else BATCH for a, b in pairs]


def _attribute(value: Any) -> Any:
    _require(isinstance(value, int | float | str))
    return int(value) if isinstance(value, bool) else value
