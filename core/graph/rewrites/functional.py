"""Turns calls of functions without weights into calls of layers, which can hold a quantizer and have a name."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from core.graph.module import Scope
from core.graph.rewrites.editor import Editor, is_activation, kind
from core.graph.signatures import named_arguments
from core.graph.trainable.modes import in_eval, is_choice
from core.graph.wrappers import guard
from core.nn import QuantCat, QuantEltwiseAdd
from core.nn.conversion import taking_over
from core.tensor.nesting import leaves, map_leaves


def _clamp(min: float | None = None, max: float | None = None) -> nn.Module | None:
    if min is not None and max is not None and min < max:
        return nn.Hardtanh(min, max)
    return nn.ReLU() if min == 0 and max is None else None


def _pool(layer: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    return lambda stride=None, **options: layer(stride=stride or None, **options)


# By the function's name: what makes its layer from the arguments after the first.
_LAYERS: dict[str, Callable[..., nn.Module | None]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "hardtanh": nn.Hardtanh,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "max_pool1d": _pool(nn.MaxPool1d),
    "max_pool2d": _pool(nn.MaxPool2d),
    "avg_pool2d": _pool(nn.AvgPool2d),
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
}
_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def convert_functions(editor: Editor, fixes_windows: bool) -> None:
    """With `fixes_windows`, a pool whose window comes from sizes becomes a layer too, with the example's window."""
    for node in editor.nodes():
        if not callable(node.target):
            continue
        name = kind(node)
        given = named_arguments(node.target, node.args, node.kwargs)
        if name in ("add", "radd"):
            _convert_sum(editor, node)
        elif name in ("cat", "concat", "concatenate"):
            _convert_cat(editor, node)
        elif node.target is F.batch_norm and given is not None:
            _convert_batch_norm(editor, node, given)
        elif name in _LAYERS and given is not None:
            x = given.pop("input")
            if fixes_windows and "pool" in name:
                given = map_leaves(functools.partial(_fixed_size, node), given)
            is_plain = is_activation(x) and not any(isinstance(leaf, fx.Node) for leaf in leaves(given))
            if is_plain and (layer := _LAYERS[name](**given)) is not None:
                _replace(editor, node, name, layer, x)
    editor.prune()


def _fixed_size(reader: fx.Node, size: Any) -> Any:
    if not isinstance(size, fx.Node) or is_choice(size) or not isinstance(size.meta.get("value"), int | tuple):
        return size
    value: Any = size.meta["value"] if isinstance(size.meta["value"], int) else tuple(size.meta["value"])
    test: Any = operator.eq, size, value, True
    with reader.graph.inserting_before(reader):
        check = reader.graph.call_function(guard, test)
    check.meta.update({key: reader.meta[key] for key in ("line", "only", "flag") if key in reader.meta}, varies=False)
    return value


def _convert_sum(editor: Editor, node: fx.Node) -> None:
    given: dict[str, Any] = dict(zip(("input", "other"), node.args, strict=False)) | node.kwargs
    terms = [given.get("input"), given.get("other")]
    if len(node.args) > 2 or given.get("alpha", 1) != 1:
        return
    activations = [x for x in terms if is_activation(x) and x.meta["shape"] == node.meta["shape"]]  # type: ignore[union-attr]
    if len(activations) == 2:
        _replace(editor, node, "add", QuantEltwiseAdd(channels=channels_of(node)), *activations)
    elif activations and any(type(x) is int and x == 0 for x in terms):  # the start of Python's `sum`
        node.replace_all_uses_with(activations[0])  # type: ignore[arg-type]
        node.meta["effect"] = False


def convert_means(editor: Editor) -> None:
    """A mean over the height and the width becomes a pool."""
    for node in editor.nodes():
        given: dict[str, Any] = dict(zip(("input", "dim", "keepdim"), node.args, strict=False)) | node.kwargs
        if kind(node) != "mean" or given.get("dtype") or not is_activation(given["input"]):
            continue
        shape, dims = given["input"].meta["shape"], leaves(given.get("dim", given.get("axis")))
        if len(shape) == 4 and all(isinstance(dim, int) for dim in dims) and {dim % 4 for dim in dims} == {2, 3}:
            pool = _replace(editor, node, "mean", nn.AdaptiveAvgPool2d(1), given["input"])
            if len(pool.meta["shape"]) == 2:
                flat = editor.after(pool, editor.add(f"{pool.meta['scope']}.flatten", nn.Flatten()), list(pool.users))
                flat.meta["keeps"], pool.meta["shape"] = True, torch.Size([*shape[:2], 1, 1])


def channels_of(node: fx.Node) -> int | None:
    shape = node.meta["shape"]
    return shape[1] or None if len(shape) > 1 else None


def _replace(editor: Editor, node: fx.Node, name: str, layer: nn.Module, *args: Any) -> fx.Node:
    return editor.replace(node, editor.add(f"{node.meta['scope']}.{name}", layer), *args)


def _convert_cat(editor: Editor, node: fx.Node) -> None:
    given: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
    parts, dim = given["tensors"], given.get("dim", given.get("axis", 0))
    if isinstance(dim, int) and len(parts) > 1 and all(map(is_activation, parts)):
        _replace(editor, node, "cat", QuantCat(dim, channels=channels_of(node)), list(parts))


def _convert_batch_norm(editor: Editor, node: fx.Node, given: dict[str, Any]) -> None:
    """For a subclass of torch's batch norm with a `forward` of its own, such as timm's with an activation inside."""
    if editor.tensor(given["running_mean"]) is None:
        return
    path = str(given["running_mean"].target).rpartition(".")[0]
    owner, training, rank = editor.root.get_submodule(path), given.get("training", False), len(node.meta["shape"])
    tensors = [(given.get(name), getattr(owner, name, None)) for name in _NORM_TENSORS]
    is_whole = all(editor.tensor(x) is own and (x is None or len(x.users) == 1) for x, own in tensors)
    momentum, eps = given.get("momentum", 0.1), given.get("eps", 1e-5)
    follows_mode = is_choice(training) and training.args[1:] == (True, False) and training.meta["flag"] == path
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
                user.meta["effect"] = False
