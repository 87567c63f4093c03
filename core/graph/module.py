"""The module that `trace` and `quantize` return."""

import copy
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import fx, nn

from core.errors import ConfigError, TraceError
from core.graph.isolation import bare
from core.graph.leaves import is_trainable_leaf, weight_hooks
from core.graph.notes import annotate, origin_of
from core.graph.revisions import follow_checkpoint
from core.graph.runtime import expect_tensor
from core.tensor.nesting import map_leaves

GRAPH_VERSION = 1
_OWN = frozenset(vars(fx.GraphModule(nn.Module(), fx.Graph()))) - frozenset(vars(nn.Module()))


class _Indexed(nn.Module):
    def __getitem__(self, key: int | str) -> Any:
        """A child, as the Sequential, ModuleList or ModuleDict that stood here would give it."""
        if not isinstance(key, int):
            return self._modules[key]
        return ([child for name, child in self._modules.items() if name.isdigit()] or [*self._modules.values()])[key]


class Scope(_Indexed):
    """Holds the parameters, buffers and children of a module whose `forward` is now part of a graph."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        remedy = "Call the whole model. To run a part on its own, trace or quantize that part."
        raise ConfigError("the code of this part of a traced model lives in the model's graph.", remedy, self)


class TracedModule(_Indexed, fx.GraphModule):
    """A GraphModule that keeps all of its model's names, and whose graph is copied and pickled as it is.

    torch unpickles a GraphModule by tracing its code again, which would fix the mode and drop the guards.
    """

    def __init__(self, root: nn.Module, graph: fx.Graph, class_name: str, held_modes: Mapping[str, bool]) -> None:
        """`held_modes` gives the modules whose mode the original's `train` does not switch."""
        super().__init__(nn.Module(), fx.Graph(), class_name)
        for name in (*root._parameters, *root._buffers, *root._modules):
            if hasattr(self, name):
                cause = f"a GraphModule has an attribute `{name}` of its own."
                raise TraceError(cause, "Rename it, or wrap the model in `torch.nn.Sequential`.", class_name)
        vars(self).update(vars(root), _held_modes=dict(held_modes))
        self.graph = graph

    def recompile(self) -> Any:
        code = super().recompile()
        own = [node for node in self.graph.nodes if node.op != "call_module"]  # a layer has its own name
        origins = {node.name: origin_of(node) for node in own}
        lines = enumerate(self.code.splitlines(), 1)
        vars(self)["_origins"] = {number: origins.get(line.strip().partition(" ")[0], {}) for number, line in lines}
        return code

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path, module in self.named_modules():
            module.training = self._held_modes.get(path, module.training)  # type: ignore[union-attr, operator]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        follow_checkpoint(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gradients = torch.is_grad_enabled()
        try:
            return super().__call__(*args, **kwargs)
        except BaseException as error:
            torch.set_grad_enabled(gradients)  # it may have come from within a `no_grad` block
            if isinstance(error, TypeError):
                self._require_fitting(args, kwargs)
            raise

    def _require_fitting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(self.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            cause = f"{error}. It takes the arguments that it was traced with: ({', '.join(signature.parameters)})."
            remedy = "Trace or quantize the original model again, with all the arguments that you need in `example`."
            raise ConfigError(cause, remedy, type(self).__name__) from None

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN and name != "_origins"}
        attributes["_constants"] = [*map(_by_name, attributes.get("_constants", ()))]
        nodes = []
        for node in self.graph.nodes:
            call = map_leaves(lambda x: _Result(x.name) if isinstance(x, fx.Node) else x, (node.args, node.kwargs))
            nodes.append((node.op, node.name, _by_name(node.target), call, origin_of(node)))
        return _blank, (GRAPH_VERSION, type(self).__name__), (attributes, nodes)

    def __setstate__(self, state: Any) -> None:
        attributes, nodes = state
        vars(self).update(attributes, _constants=[*map(_found, attributes["_constants"])])
        graph, made = fx.Graph(), dict[str, fx.Node]()
        for op, name, target, call, origin in nodes:
            args, kwargs = map_leaves(lambda x: made[x] if isinstance(x, _Result) else x, call)
            made[name] = annotate(graph.create_node(op, _found(target), args, kwargs, name=name), **origin)
        self.graph = graph

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _, arguments, state = self.__reduce__()
        result: Any = memo.setdefault(id(self), _blank(*arguments))
        result.__setstate__(copy.deepcopy(state, memo))
        return result

    def __copy__(self) -> Self:
        _, arguments, state = self.__reduce__()
        result: Self = _blank(*arguments)  # type: ignore[assignment]
        attributes = {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in state[0].items()}
        result.__setstate__((attributes, state[1]))
        return result


def traced_ranks(model: nn.Module) -> dict[str, int]:
    """The rank of each tensor that a traced model needs, by name and in order. Any other model has none."""
    graph = model.graph if isinstance(model, TracedModule) else fx.Graph()
    return dict(node.args[1:] for node in graph.find_nodes(op="call_function", target=expect_tensor))


def skeleton(model: nn.Module, done: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    """The model's tensors and layers under their own names, without its code and hooks. It shares the tensors."""
    is_root, done = done is None, {} if done is None else done
    if model in done:
        return done[model]
    if is_trainable_leaf(model) and not is_root:
        result = bare(model)
        result._forward_pre_hooks.update(weight_hooks(model))
        if vars(result).get("inplace"):
            result.inplace = False  # type: ignore[assignment]
    else:
        result = Scope()
        result.training = model.training
        result._parameters.update(model._parameters)
        result._buffers.update(model._buffers)
        result._non_persistent_buffers_set.update(model._non_persistent_buffers_set)
        result._modules.update({name: x if x is None else skeleton(x, done) for name, x in model._modules.items()})
    done[model] = result
    return result


class _Result(str):
    """In a pickled graph, the result of the node of this name."""


class _Function(str):
    """In a pickled graph, one of torch's functions. Many of them cannot be pickled themselves."""


def _by_name(value: Any) -> Any:
    name = torch.overrides.resolve_name(value) if callable(value) and not isinstance(value, type) else None
    if name is None:
        return value
    is_operator = isinstance(value, type(torch.ops.aten.add) | type(torch.ops.aten.add.Tensor))
    return _Function(f"torch.ops.{name}" if is_operator else name)


def _found(value: Any) -> Any:
    return pkgutil.resolve_name(value.replace("torch.", "torch:", 1)) if isinstance(value, _Function) else value


def _blank(version: int, class_name: str) -> TracedModule:
    if version > GRAPH_VERSION:
        cause = f"its graph has format version {version}, and this release reads up to {GRAPH_VERSION}."
        raise ConfigError(cause, "Upgrade core-quant.", class_name)
    return TracedModule(nn.Module(), fx.Graph(), class_name, {})
