"""Turns calls of functions without weights into calls of layers, which can hold a quantizer and have a name."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from core.graph.module import Scope
from core.graph.notes import annotate, notes
from core.graph.operations import NO_BOUND, as_layer
from core.graph.rewrites.editor import Editor, called_name, is_activation
from core.graph.signatures import named_arguments
from core.graph.trainable.modes import in_eval, is_choice
from core.graph.wrappers import guard
from core.nn import QuantCat, QuantEltwiseAdd
from core.nn.conversion import taking_over
from core.tensor.nesting import map_leaves

# The functions that become layers. Checkpoints hold those layers' names, so the list cannot grow.
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clip", "clamp_min", "sigmoid", "tanh")
_POOLS = ("max_pool1d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def convert_functions(editor: Editor, fixes_windows: bool) -> None:
    """With `fixes_windows`, a pool whose window comes from sizes becomes a layer too, with the example's window."""
    for node in editor.nodes():
        if not callable(node.target):
            continue
        name = called_name(node)
        given = named_arguments(node.target, node.args, node.kwargs)
        if name in ("add", "radd"):
            _convert_sum(editor, node)
        elif name in ("cat", "concat", "concatenate"):
            _convert_cat(editor, node)
        elif node.target is F.batch_norm and given is not None:
            _convert_batch_norm(editor, node, given)
        elif name in (*_ACTIVATIONS, *_POOLS) and given is not None and is_activation(x := given.pop("input")):
            if fixes_windows and name in _POOLS:
                given = map_leaves(functools.partial(fixed_size, node), given)
            layer = as_layer(node.target, (x,), given, len(notes(x).shape))
            if layer is not None and NO_BOUND not in (-getattr(layer, "min_val", 0), getattr(layer, "max_val", 0)):
                to_layer(editor, node, name, layer, x)
    editor.prune()


def fixed_size(reader: fx.Node, size: Any) -> Any:
    if not isinstance(size, fx.Node) or is_choice(size) or not isinstance(notes(size).value, int | tuple):
        return size
    value: Any = notes(size).value if isinstance(notes(size).value, int) else tuple(notes(size).value)
    test: Any = operator.eq, size, value, True
    with reader.graph.inserting_before(reader):
        place = notes(reader)
        annotate(reader.graph.call_function(guard, test), line=place.line, only_when=place.only_when, flag=place.flag)
    return value


def _convert_sum(editor: Editor, node: fx.Node) -> None:
    given: dict[str, Any] = dict(zip(("input", "other"), node.args, strict=False)) | node.kwargs
    terms = [given.get("input"), given.get("other")]
    if len(node.args) > 2 or given.get("alpha", 1) != 1:
        return
    activations = [x for x in terms if is_activation(x) and notes(x).shape == notes(node).shape]
    if len(activations) == 2:
        to_layer(editor, node, "add", QuantEltwiseAdd(channels=channels_of(node)), *activations)
    elif activations and any(type(x) is int and x == 0 for x in terms):  # the start of Python's `sum`
        node.replace_all_uses_with(activations[0])  # type: ignore[arg-type]
        notes(node).has_effect = False


def convert_means(editor: Editor) -> None:
    """A mean over the height and the width becomes a pool."""
    for node in editor.nodes():
        x = node.args[0] if node.args else node.kwargs.get("input")
        shape = notes(x).shape if called_name(node) == "mean" and is_activation(x) else ()
        if len(shape) == 4 and (layer := as_layer(node.target, node.args, node.kwargs, 4)) is not None:
            pool = to_layer(editor, node, "mean", layer, x)
            if len(notes(pool).shape) == 2:
                flat = editor.after(pool, editor.add(f"{notes(pool).scope}.flatten", nn.Flatten()), list(pool.users))
                notes(flat).selects, notes(pool).shape = True, torch.Size([*shape[:2], 1, 1])


def channels_of(node: fx.Node) -> int | None:
    shape = notes(node).shape
    return shape[1] or None if len(shape) > 1 else None


def to_layer(editor: Editor, node: fx.Node, name: str, layer: nn.Module, *args: Any) -> fx.Node:
    return editor.replace(node, editor.add(f"{notes(node).scope}.{name}", layer), *args)


def _convert_cat(editor: Editor, node: fx.Node) -> None:
    given: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
    parts, dim = given["tensors"], given.get("dim", given.get("axis", 0))
    if isinstance(dim, int) and len(parts) > 1 and all(map(is_activation, parts)):
        to_layer(editor, node, "cat", QuantCat(dim, channels=channels_of(node)), list(parts))


def _convert_batch_norm(editor: Editor, node: fx.Node, given: dict[str, Any]) -> None:
    """For a subclass of torch's batch norm with a `forward` of its own, such as timm's with an activation inside."""
    if editor.tensor(given["running_mean"]) is None:
        return
    path = str(given["running_mean"].target).rpartition(".")[0]
    owner, training, rank = editor.root.get_submodule(path), given.get("training", False), len(notes(node).shape)
    tensors = [(given.get(name), getattr(owner, name, None)) for name in _NORM_TENSORS]
    is_whole = all(editor.tensor(x) is own and (x is None or len(x.users) == 1) for x, own in tensors)
    momentum, eps = given.get("momentum", 0.1), given.get("eps", 1e-5)
    follows_mode = is_choice(training) and training.args[1:] == (True, False) and notes(training).flag == path
    if not (path and isinstance(owner, Scope) and is_whole and rank in _NORMS and (follows_mode or training is False)):
        return
    if isinstance(momentum, fx.Node) or isinstance(eps, fx.Node) or in_eval(training):
        return
    layer = taking_over(_NORMS[rank](len(owner.running_mean), eps, momentum, affine=False), owner)  # type: ignore[arg-type]
    layer.affine = layer.weight is not None
    if not hasattr(owner, "num_batches_tracked"):
        layer.num_batches_tracked = None
    editor.swap(owner, layer)
    if not follows_mode:
        editor.program.held_modes[path] = layer.training = False
    editor.replace(node, path, given["input"])
    for counter in editor.graph.find_nodes(op="get_attr"):  # the layer counts for itself
        if counter.target == f"{path}.num_batches_tracked":
            for user in counter.users:
                notes(user).has_effect = False
