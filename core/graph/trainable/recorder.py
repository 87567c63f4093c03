"""Records a run so that the graph can stand in for the model while it trains, and on another device.

Beyond what `Recorder` keeps, that takes changes to buffers, random draws, `no_grad` blocks, custom gradients and
the devices that tensors are made on.
"""

import inspect
import operator
import random
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from core._torch import BatchNorm, set_grad_enabled, storage_id
from core.graph import runtime, wrappers
from core.graph.notes import notes
from core.graph.objects import Opaque, contents, template_of
from core.graph.randomness import draws_so_far, is_alone
from core.graph.recording.recorder import VALUE_READS, Recorder, function_name, mark, run
from core.graph.trainable.custom_gradients import FunctionWatch
from core.tensor import QuantTensor
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact


class TrainingRecorder(Recorder):
    """Run it with gradients on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._model = model
        self._state = dict((*model.named_parameters(), *model.named_buffers()))
        self._storages = {_storage(x) for x in self._state.values()} - {0}
        self._devices: dict[int, tuple[torch.device, fx.Node]] = {}
        self._anchor = torch.empty(0)  # becomes a buffer, if the graph needs the model's device
        self._quantized: set[fx.Node] = set()
        self._stopped: fx.Node | None = None  # the start of the `no_grad` block that is open
        self._functions = FunctionWatch()
        self._function: tuple[FrameType, fx.Node] | None = None  # the last call of an autograd function
        self._pending: dict[int, tuple[Tensor, fx.Node]] = {}  # what such calls have made
        self._foreign_draws = _foreign_random_state()

    def finish(self, result: Any) -> None:
        """Ends the graph with what the model returned."""
        self._require_torch_randomness()
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if self._state.get(name) is not tensor:
                line = notes(self._known[tensor][0]).line if tensor in self._known else None
                remedy = "Change it in place, as with `copy_`, or make it in `__init__`."
                raise self.error(f"`forward` puts another tensor in the place of `{name}`", remedy, line)
        self._follow_gradient_mode()
        self.graph.output(self._returned(result))

    def call_layer(self, path: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return forward(*args, **kwargs)
        if self._functions.frame() is not None:
            remedy = "Call layers outside `torch.autograd.Function`. Use `checkpoint(..., use_reentrant=False)`."
            raise self.error("it runs inside an autograd function", remedy)
        self._follow_gradient_mode()
        training = layer.training
        layer.training = training and not isinstance(layer, BatchNorm)  # which would refuse a batch of one
        try:
            return super().call_layer(path, layer, forward, *args, **kwargs)
        finally:
            layer.training = training

    def _record(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function_name(function)
        if function is mark or function is set_grad_enabled:
            return None if function is mark else function(*args, **kwargs)
        self._require_torch_randomness()
        if frame := self._functions.frame():
            return self._inside_function(frame, run(function, *map_leaves(wrappers.unwrap, (args, kwargs))))
        self._follow_gradient_mode()
        written = [x for x in leaves(kwargs.get("out")) if isinstance(x, Tensor)]
        if name == "__set__" or any(map(self._keeps_changes_to, written)):
            raise self.error("it assigns to a tensor's attribute, or to a buffer through `out=`", "Use `copy_`.")
        if name == "register_hook":
            remedy = "Change the gradient in the `backward` of a `torch.autograd.Function`."
            raise self.error("a graph cannot hold a hook on a tensor's gradient", remedy)
        last, draws = self._last_node(), draws_so_far()
        result = super()._record(function, args, kwargs)
        if draws != draws_so_far() or name in ("batch_norm", "instance_norm"):
            while last is not self._last_node():
                last = last.next
                if last.op == "call_function":
                    notes(last).has_effect = True
                    self._varying.add(last)
        return result

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, name: str) -> fx.Node:
        node = super()._add(op, target, args, kwargs, name)
        notes(node).has_effect = op == "call_module"
        return node

    def _node(self, value: Any) -> Any:
        if id(value) in self._devices:
            return self._devices[id(value)][1]
        if isinstance(value, torch.device) and value.type == "cpu":  # such as `self.device`: it moves with the model
            return self._add("call_function", getattr, (self._node(self._anchor), "device"), {}, "device")
        if id(value) in self._pending:
            tensor, call = self._pending.pop(id(value))
            self._bind(tensor, self._add("call_function", operator.getitem, (call, tensor.output_nr), {}, "getitem"))
        node = super()._node(value)
        if not isinstance(exact(value), Tensor):
            if not callable(value) and any(isinstance(x, Tensor) for x in contents(value)):
                remedy = "Pass tensors alone, or in tuples, lists and dicts."
                raise self.error(f"it is given a {type(value).__name__} that holds tensors", remedy)
        elif isinstance(value, nn.Parameter):  # it will change
            self._varying.add(node)
        if isinstance(value, Tensor) and node in self._quantized:
            return self._add("call_function", runtime.value_of, (node,), {}, "value")
        return node

    def _bind(self, result: Any, node: fx.Node) -> Any:
        if type(result) in (tuple, list) and node.op == "call_function":  # `split` and `unbind` count by a size
            self._guard(self._add("call_function", len, (node,), {}, "len"), len(result))
        if isinstance(result, QuantTensor):
            self._quantized.add(node)
            for part in ("scale", "zero_point"):
                if (tensor := getattr(result.grid, part)) is not None:
                    self._bind(tensor, self._add("call_function", getattr, (node, part), {}, part))
        return super()._bind(result, node)

    def _changed(self, tensor: Tensor, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._keeps_changes_to(tensor):
            node = self._add("call_function", function, args, kwargs, function_name(function).strip("_"))
            notes(node).has_effect = True
        else:
            super()._changed(tensor, function, args, kwargs)

    def _keeps_changes_to(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._storages

    def _other_result(self, result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = function_name(function)
        if isinstance(result, torch.device) and name == "device":
            self._devices[id(result)] = result, self._add("call_function", function, args, kwargs, name)
        elif name in VALUE_READS and not self.in_hook:  # of a buffer, or of a tensor made from sizes
            is_array = isinstance(result, np.ndarray)
            if is_array:
                function, args, kwargs = Tensor.tolist, args[:1], {}
            read = self._add("call_function", function, args, kwargs, name.strip("_"))
            self._guard(read, result.tolist() if is_array else result)
        return super()._other_result(result, function, args, kwargs)

    def _guard(self, node: fx.Node, value: Any) -> None:
        self._add("call_function", wrappers.guard, (operator.eq, node, value, True), {}, "guard")

    def _returned(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._returned, value))
        if type(value) is dict:
            return {key: self._returned(item) for key, item in value.items()}
        if isinstance(value, Tensor | QuantTensor | int | float | str | None):
            return self._node(value)
        try:
            template, held = template_of(value)
        except Exception as error:
            remedy = "Return tensors, alone or in tuples, lists, dicts and dataclasses."
            raise self.error(f"the {type(value).__name__} that it returns cannot be copied: {error}", remedy) from error
        parts = [self._node(x) for x in held]
        return self._add("call_function", runtime.rebuild, (Opaque(template), *parts), {}, "result")

    def _inside_function(self, frame: FrameType, result: Any) -> Any:
        """One node stands for an autograd function's whole call, so that its `backward` is kept."""
        if self._function is None or self._function[0] is not frame:
            function, args = self._functions.call(frame)
            if any(map(_may_hold_layers, leaves(args))):
                remedy = "Pass it tensors and plain values. Use `checkpoint(..., use_reentrant=False)`."
                raise self.error(f"`{function.__name__}` is given a module or a closure", remedy)
            node_args = (function, *map_leaves(self._node, args))
            self._function = frame, self._add("call_function", runtime.apply_function, node_args, {}, function.__name__)
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):
                self._pending[id(tensor)] = tensor, self._function[1]
        return result

    def _follow_gradient_mode(self) -> None:
        if torch.is_grad_enabled() == (self._stopped is None):
            return
        if self._stopped is None:
            node = self._stopped = self._add("call_function", runtime.stop_gradients, (), {}, "no_grad")
        else:
            node = self._add("call_function", runtime.resume_gradients, (self._stopped,), {}, "grad")
            self._stopped = None
        notes(node).has_effect = True

    def _require_torch_randomness(self) -> None:
        if _foreign_random_state() != self._foreign_draws:
            remedy = "Draw random numbers with torch, and keep what they decide in tensors."
            remedy += "" if is_alone() else " If it is another thread that draws them, pause that for the trace."
            raise self.error("it has drawn a random number from Python or numpy, at or before this line", remedy)

    def _last_node(self) -> fx.Node:
        last: fx.Node = next(iter(reversed(self.graph.nodes)))
        return last


def _storage(tensor: Tensor) -> int:
    return int(storage_id(tensor.untyped_storage())) if tensor.layout == torch.strided else 0


def _foreign_random_state() -> Any:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(keys), rest  # type: ignore[arg-type]


def _may_hold_layers(value: Any) -> bool:
    is_plain = inspect.isbuiltin(value) or (inspect.isfunction(value) and not value.__closure__)
    return callable(value) and not is_plain
