"""Turns the functions that other recipes leave alone into layers, so that each can be a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from core.graph.notes import annotate, notes
from core.graph.operations import as_layer
from core.graph.rewrites.editor import Editor, called_name, is_activation
from core.graph.rewrites.functional import channels_of, convert_means, fixed_size, to_layer
from core.graph.signatures import named_arguments
from core.nn import QuantActivation, QuantEltwiseAdd
from core.nn.merge import QuantProduct
from core.tensor.nesting import leaves, map_leaves


def _softmax(dim: int, _stacklevel: int = 0, dtype: Any = None) -> nn.Module | None:
    return nn.Softmax(dim) if dtype in (None, torch.float32) else None


def _interpolate(antialias: bool = False, **options: Any) -> nn.Module | None:
    return None if antialias else nn.Upsample(**options)


_LAYERS: dict[str, Callable[..., nn.Module | None]] = {"softmax": _softmax, "interpolate": _interpolate}
_LAYERS |= {"hardswish": nn.Hardswish, "hardsigmoid": nn.Hardsigmoid, "silu": nn.SiLU}
_SUMS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "subtract": (1, -1), "rsub": (-1, 1)}  # the operands' signs
_PRODUCTS = ("mul", "multiply", "rmul")
_QUOTIENTS = ("div", "divide", "truediv", "true_divide")


def convert_all_functions(editor: Editor) -> None:
    convert_means(editor)
    for node in editor.nodes():
        if callable(node.target) and not notes(node).selects:
            is_arithmetic = called_name(node) in (*_SUMS, *_PRODUCTS, *_QUOTIENTS, "neg")
            (_convert_arithmetic if is_arithmetic else _convert_function)(editor, node)
    for node in editor.nodes():
        if type(editor.layer(node)) is nn.SiLU:  # a sigmoid and a product
            (x,) = node.all_input_nodes
            gate = _before(editor, node, "gate", nn.Sigmoid(), x)
            to_layer(editor, node, "silu", QuantProduct(channels=channels_of(node)), x, gate)
    editor.prune()


def _convert_function(editor: Editor, node: Any) -> None:
    name, given = called_name(node), named_arguments(node.target, node.args, node.kwargs)
    if name == "mean":  # torch lists only one of its signatures
        given = dict(zip(("input", "dim", "keepdim"), node.args, strict=False)) | node.kwargs
    if given is None or not is_activation(x := given.pop("input", None)):
        return
    if name == "interpolate" or "pool" in name:
        given = map_leaves(functools.partial(fixed_size, node), given)
    if any(isinstance(leaf, fx.Node) for leaf in leaves(given)):
        return
    if name == "mean":
        layer: Any = QuantActivation(functools.partial(torch.mean, **given), None)
    else:
        layer = _LAYERS[name](**given) if name in _LAYERS else as_layer(node.target, (x,), given, len(notes(x).shape))
    if layer is not None:
        to_layer(editor, node, name, layer, x)


def _convert_arithmetic(editor: Editor, node: fx.Node) -> None:
    """A difference becomes a sum, and a division by a constant a product."""
    name = called_name(node)
    operands: list[Any] = [*node.args, -1] if name == "neg" else [*node.args]
    is_known = all(isinstance(x, int | float) or (isinstance(x, fx.Node) and notes(x).is_float) for x in operands)
    if node.kwargs or len(operands) != 2 or not is_known or (name in _QUOTIENTS and is_activation(operands[1])):
        return
    if name in _SUMS:
        operands = [x if sign > 0 else _negated(editor, node, x) for x, sign in zip(operands, _SUMS[name], strict=True)]
    elif name in _QUOTIENTS:
        divisor = operands[1]
        operands[1] = editor.after(divisor, torch.reciprocal, []) if isinstance(divisor, fx.Node) else 1 / divisor
    x, other = sorted(operands, key=is_activation, reverse=True)
    if isinstance(other, fx.Node):
        kind = QuantEltwiseAdd if name in _SUMS else QuantProduct
        to_layer(editor, node, name, kind(channels=channels_of(node)), x, other)
    else:
        to_layer(editor, node, name, _with_scalar(torch.add if name in _SUMS else torch.mul, other), x)


def _negated(editor: Editor, reader: fx.Node, x: Any) -> Any:
    if is_activation(x):
        return _before(editor, reader, "neg", _with_scalar(torch.mul, -1), x)
    return editor.after(x, torch.neg, []) if isinstance(x, fx.Node) else -x


def _with_scalar(function: Callable[..., Any], other: float) -> nn.Module:
    return QuantActivation(functools.partial(function, other=float(other)), None)


def _before(editor: Editor, reader: fx.Node, name: str, layer: nn.Module, x: fx.Node) -> fx.Node:
    path = editor.add(f"{notes(reader).scope}.{name}", layer)
    with editor.graph.inserting_before(reader):
        node = editor.graph.create_node("call_module", path, (x,), name="layer")
    return annotate(node, reader, name=path, shape=notes(x).shape)
