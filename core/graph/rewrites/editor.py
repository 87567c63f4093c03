"""A program and its layers, while they are rewritten."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn

from core._torch import is_erased, is_plain_layer
from core.graph.inputs import unique
from core.graph.isolation import bare, eval_copy
from core.graph.notes import annotate, notes
from core.graph.operations import hands_on_grid
from core.graph.recording.execution import Values, arguments, execute, prune
from core.graph.recording.recorder import function_name, run
from core.graph.runtime import rebuild
from core.graph.trainable.modes import is_choice
from core.graph.trainable.program import Program
from core.graph.trainable.trials import must_stay
from core.quant.provisional import quantizers_of
from core.tensor.nesting import leaves
from core.tensor.rules import RULES


class Editor:
    """Only what runs in eval mode is quantized, so that is what the notes on the nodes describe.

    Attributes:
        left_in_float: The names of the calls with weights that could not be quantized.
        frozen: Those whose computed weights were replaced by their values.
    """

    def __init__(self, program: Program, root: nn.Module) -> None:
        self.program, self.graph, self.root = program, program.graph, root
        self.left_in_float: list[str] = []
        self.frozen: list[str] = []
        self._annotate(eval_copy(root, shares_weights=True))

    def nodes(self) -> Iterator[fx.Node]:
        """The calls that run in eval mode and give floats that depend on the inputs. They may be edited meanwhile."""
        return (x for x in list(self.graph.nodes) if x.op.startswith("call") and is_activation(x) and not is_erased(x))

    def layer(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self.root.get_submodule(node.target) if is_call else None

    def calls(self, layer: nn.Module) -> list[fx.Node]:
        return [node for node in self.graph.find_nodes(op="call_module") if self.layer(node) is layer]

    def tensor(self, node: Any) -> Tensor | None:
        """The parameter or buffer that a node reads."""
        if not isinstance(node, fx.Node) or node.op != "get_attr" or not notes(node).is_state:
            return None
        owner, _, name = str(node.target).rpartition(".")
        tensor: Tensor | None = getattr(self.root.get_submodule(owner), name, None)
        return tensor

    def is_private(self, layer: nn.Module) -> bool:
        """Whether nothing but the layer's own calls can see its tensors."""
        own = {id(x) for x in (*layer.parameters(False), *layer.buffers(False))}
        others = [x for m in self.root.modules() if m is not layer for x in (*m.parameters(False), *m.buffers(False))]
        read = [self.tensor(node) for node in self.graph.find_nodes(op="get_attr") if node.users]
        return not any(id(x) in own for x in (*others, *read))

    def swap(self, old: nn.Module, new: nn.Module) -> None:
        """Under each of its names."""
        new.training = old.training
        for parent in list(self.root.modules()):
            parent._modules.update({name: new for name, child in parent._modules.items() if child is old})

    def substitute(self, node: fx.Node, new: nn.Module) -> None:
        """For this call alone. The first call of a shared layer keeps its name, and the others get a number."""
        old, path = self.layer(node), str(node.target)
        for other in self.calls(old):
            if other is not node and other.target == path:
                other.target = self.add(path, bare(old))
        parent, _, name = path.rpartition(".")
        self.root.get_submodule(parent)._modules[name] = new.train(old.training)
        node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}

    def add(self, wanted: str, layer: nn.Module) -> str:
        """Adds a layer under the path `wanted`, numbered if that is taken, and returns the path."""
        scope, _, name = wanted.rpartition(".")
        parent = self.root.get_submodule(scope)
        name = unique(name, {*dir(parent), *parent._modules, *dir(fx.GraphModule)})
        parent.add_module(name, layer.train(parent.training))
        return f"{scope}.{name}".lstrip(".")

    def replace(self, node: fx.Node, path: str, *args: Any) -> fx.Node:
        """Calls the layer at `path` instead."""
        with self.graph.inserting_before(node):
            new = self.graph.create_node("call_module", path, args, name="layer")
        annotate(new, node, name=path, has_effect=True)
        node.replace_all_uses_with(new)
        self.graph.erase_node(node)
        return new

    def after(self, source: fx.Node, target: str | Callable[..., Any], readers: list[fx.Node]) -> fx.Node:
        """Puts a layer or a function between `source` and `readers`."""
        anchor = source
        while anchor.next.op == "placeholder":
            anchor = anchor.next
        with self.graph.inserting_after(anchor):
            op = "call_function" if callable(target) else "call_module"
            new = self.graph.create_node(op, target, (source,), name="value")
        flag = "" if is_choice(source) else notes(source).flag
        annotate(new, source, flag=flag, has_effect=False, selects=False, is_state=False, is_parameter=False)
        source.replace_all_uses_with(new, lambda user: user in readers)
        return new

    def move_quantizers(self) -> None:
        """A layer without weights follows the nearest weights before it to their device, or else the first."""
        layers = [self.layer(node) for node in self.graph.find_nodes(op="call_module")]
        devices = [next((x.device for x in layer.parameters(recurse=False)), None) for layer in layers]
        device = next(filter(None, devices), None)
        for layer, own in zip(layers, devices, strict=True):
            device = own or device
            for quantizer in quantizers_of(layer):
                quantizer.to(device)

    def prune(self) -> None:
        prune(self.graph, keep=must_stay)

    def _annotate(self, layers: nn.Module) -> None:
        def compute(node: fx.Node, values: Values) -> Any:
            args, kwargs = arguments(node, values)
            if node.op == "get_attr":
                return notes(node).value.clone()
            if notes(node).only_when or node.target is rebuild:
                return None
            if is_choice(node):
                return args[2]
            if callable(node.target):
                return run(node.target, args, kwargs)
            return layers.get_submodule(node.target)(*args, **kwargs)

        def note(node: fx.Node, value: Any) -> None:
            has_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(value))
            varies = node.op == "placeholder" or (has_tensors and any(notes(x).varies for x in node.all_input_nodes))
            annotate(node, varies=varies, value=None if varies else value, layer=None)
            if isinstance(value, Tensor) and value.is_floating_point():
                annotate(node, is_float=True, shape=value.shape)

        def step(node: fx.Node, values: Values) -> Any:
            note(node, value := compute(node, values))
            if notes(node).varies and _may_select(node, layers) and isinstance(first := node.args[0], fx.Node):
                if isinstance(values[first], tuple):  # a part of what `split` gave
                    notes(node).selects = notes(first).selects and notes(node).is_float
                elif notes(first).is_float:
                    notes(node).selects = hands_on_grid(lambda x: compute(node, values | {first: x}), values[first])
            return value

        execution = execute(self.graph, self.program.example.cloned().tensors, step)
        for node, value in execution.values.items():
            note(node, value)
        execution.run()


def is_activation(value: Any) -> bool:
    return isinstance(value, fx.Node) and notes(value).varies and notes(value).is_float


def called_name(node: fx.Node) -> str:
    """The name of the function that a node calls, without an operator's underscores. Empty for a layer."""
    return function_name(node.target).strip("_") if callable(node.target) else ""


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need a node's values, and not only its sizes or its device."""
    return [user for user in node.users if not notes(user).is_size and called_name(user) != "device"]


def _may_select(node: fx.Node, layers: nn.Module) -> bool:
    if not node.args or node.op == "placeholder":
        return False
    if callable(node.target):
        return node.target in RULES or called_name(node) == "getitem"
    return is_plain_layer(layers.get_submodule(node.target))
