"""Turns a recorded graph into a module with the model's signature, whose code fx can generate."""

import functools
import inspect
import keyword
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from core._torch import pytree
from core.errors import TraceError
from core.graph import runtime
from core.graph.inputs import unique
from core.graph.module import TracedModule
from core.graph.notes import annotate, notes, origin_of
from core.graph.objects import Opaque
from core.graph.recording.execution import input_nodes
from core.graph.recording.recorder import function_name
from core.graph.trainable.program import Program, dependents
from core.graph.wrappers import guard
from core.tensor.nesting import map_leaves

_LITERALS = (bool, int, float, complex, str, type(None), type(...))
_LITERALS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


def assemble(program: Program, root: nn.Module) -> TracedModule:
    """`root` is a skeleton of the model, and becomes part of the result."""
    writer = _Writer(root)
    inputs = writer.signature(program)
    writer.copies.update(zip(input_nodes(program.graph), inputs, strict=True))
    writer.skippable = dependents(x for x in input_nodes(program.graph) if notes(x).name in program.optional)
    for node in program.graph.nodes:
        if node.op != "placeholder":
            waiver = inputs[program.example.batched.index(True)] if notes(node).is_waived else None
            writer.copy(node, waiver)
    module = TracedModule(root, writer.graph, program.name, program.held_modes)
    vars(module).update(_constants=writer.constants, _optional=program.optional)
    return module


class _Writer:
    def __init__(self, root: nn.Module) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.constants: list[Any] = []
        self.skippable: set[fx.Node] = set()  # the nodes that run only if the optional arguments are given
        self._is_given: fx.Node | None = None
        self._root = root
        self._device = next((x.device for x in (*root.parameters(), *root.buffers())), None)

    def signature(self, program: Program) -> list[fx.Node]:
        """Adds the parameters and their guards, and returns the node of each input tensor."""
        example = program.example
        given = example.tree.join(example.tensors)
        parameters = [p for p in example.signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        last = max((index for index, p in enumerate(parameters) if p.name in given), default=-1)
        needed = parameters[: last + 1]
        defaults = {p.name: p.default for p in needed if p.kind is not p.VAR_POSITIONAL or p.name in given}
        defaults |= {name: None for name in given if name not in defaults}
        nodes, has_default = {}, False
        for name, default in defaults.items():
            if not name.isidentifier() or keyword.iskeyword(name):
                raise TraceError(f"fx cannot write {name!r} as an argument's name.", "Rename that key.", program.name)
            is_variadic = any(p.name == name and p.kind is p.VAR_POSITIONAL for p in parameters)
            has_default |= default is not inspect.Parameter.empty
            defaults[name] = default = default if type(default) in _LITERALS else None
            stated = (default,) if has_default and not is_variadic else ()
            nodes[name] = self.graph.create_node("placeholder", f"*{name}" if is_variadic else name, stated, name=name)
        for name in nodes.keys() - given.keys():
            self._call(runtime.expect_constant, nodes[name], name, defaults[name])
        optional = [nodes[name] for name in program.optional]
        self._is_given = self._call(runtime.is_given, *optional) if optional else None
        tensors = [tensor for name, value in given.items() for tensor in self._unpack(nodes[name], name, value)]
        for (index, dim), line in program.fixed_sizes.items():
            size = example.tensors[index].size(dim)
            check = self._call(runtime.expect_size, tensors[index], example.tree.names[index], dim, size, line)
            annotate(check, line=line)
        for check in [user for node in optional for user in node.users if user is not self._is_given]:
            with self.graph.inserting_before(check):
                check.args = (self._is_given, True, self._argument(check.target), *check.args)
            check.target = runtime.only_in
        if program.eval_only:
            self._call(runtime.expect_eval, self._flag(""), program.eval_only)
        return tensors

    def _unpack(self, node: fx.Node, name: str, value: Any) -> list[fx.Node]:
        items, tensors = pytree.tree_flatten_with_path(value)[0], []
        if len(items) != 1 or items[0][0]:
            self._call(runtime.expect_items, node, name, len(items))
        for path, leaf in items:
            part = node
            for key in path:
                if isinstance(key, pytree.GetAttrKey):
                    part = self._call(getattr, part, key.name)
                else:
                    index = key.idx if isinstance(key, pytree.SequenceKey) else key.key
                    part = self._call(operator.getitem, part, index)
            if isinstance(leaf, Tensor):
                self._call(runtime.expect_tensor, part, name + pytree.keystr(path), leaf.dim())
                tensors.append(part)
            else:
                self._call(runtime.expect_constant, part, name + pytree.keystr(path), self._argument(leaf))
        return tensors

    def copy(self, node: fx.Node, waiver: fx.Node | None) -> None:
        """With a `waiver`, the node is a guard that passes whenever that input holds one sample."""
        op, target = node.op, node.target
        args, kwargs = node.args, node.kwargs
        paths = [notes(node).flag, target if op in ("get_attr", "call_module") else ""]
        for word in (x for path in paths for x in str(path).split(".")):
            if keyword.iskeyword(word) or not word.isprintable() or set(word) & set("\\'\""):
                cause = (
                    f"fx cannot write {word!r} as a name: it is a Python keyword, or has a quote or an escape in it."
                )
                raise TraceError(cause, "Rename it.", notes(node).name)
        if op == "get_attr" and not notes(node).is_state:
            target = unique("_constant", set(self._root._buffers))
            self._root.register_buffer(target, notes(node).value.to(self._device), persistent=False)
        elif target is guard:
            compare, left, right, outcome = args
            target, args = runtime.expect, (left, function_name(compare), right, outcome, notes(node).line)  # type: ignore[arg-type]
        elif isinstance(target, functools.partial):
            args, target = (*target.args, *args), target.func
        elif callable(target):
            op, target, args = _as_written(target, args)
        args, kwargs = map_leaves(self._argument, (args, kwargs))
        if waiver is not None:
            args = (*args, self._call(operator.eq, self.graph.call_method("size", (waiver, 0)), 1))
        if target is runtime.by_mode:
            args = (self._flag(notes(node).flag), *args[1:])
        conditions: list[Any] = [(self._is_given, True)] if node in self.skippable else []
        if notes(node).only_when is not None:
            conditions.append((self._flag(notes(node).flag), notes(node).only_when))
        for condition in conditions:
            callee = self.graph.create_node("get_attr", target) if op == "call_module" else self._argument(target)
            op, target, args = "call_function", runtime.only_in, (*condition, callee, *args)
        name = str(node.target).replace(".", "_") if node.op in ("call_module", "get_attr") else node.name
        self.copies[node] = annotate(self.graph.create_node(op, target, args, kwargs, name=name), **origin_of(node))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.copies[value]
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) in _LITERALS:
            return value
        self.constants.append(value.value if isinstance(value, Opaque) else value)
        return self._call(operator.getitem, self.graph.create_node("get_attr", "_constants"), len(self.constants) - 1)

    def _flag(self, path: str) -> fx.Node:
        return self.graph.create_node("get_attr", f"{path}.training".lstrip("."), name="training")

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)


def _as_written(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, Any, tuple[Any, ...]]:
    """A method or a property is looked up on its object, which may be a QuantTensor."""
    name = function_name(function)
    if getattr(function, "__name__", "") == "__get__":
        return "call_function", getattr, (args[0], name)
    if name == "__getitem__":
        return "call_function", operator.getitem, args
    method = _method_names().get(id(function))
    return ("call_function", function, args) if method is None else ("call_method", method, args)


@functools.cache
def _method_names() -> dict[int, str]:
    members = {name: inspect.getattr_static(Tensor, name) for name in dir(Tensor)}
    base = {name: member for name, member in vars(Tensor.__base__).items() if inspect.isroutine(member)}
    return {id(member): name for name, member in (*base.items(), *members.items()) if inspect.isroutine(member)}
