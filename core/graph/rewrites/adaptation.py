"""Fits the layers without weights to a target: their order, and the target's own versions of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from core._torch import is_plain_layer
from core.errors import PluginError
from core.graph.notes import annotate, notes
from core.graph.rewrites.editor import Editor, called_name, is_activation, readers
from core.graph.rewrites.functional import convert_means
from core.nn import QuantCat

# These hand on some of their input's values, and a monotonic function commutes with that choice.
_SELECTING = (nn.Identity, nn.Flatten, nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool2d)
_SELECTING_FUNCTIONS = ("flatten", "view", "reshape", "contiguous")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d")


def activate_early(editor: Editor) -> None:
    for node in editor.nodes():
        function = editor.layer(node)
        is_linear = type(function) is nn.ReLU or (type(function) is nn.LeakyReLU and function.negative_slope >= 0)
        if node.args and (is_linear or type(function) in (nn.Hardtanh, nn.ReLU6)):
            _move_up(editor, node, is_linear)


def _move_up(editor: Editor, node: fx.Node, is_linear: bool) -> None:
    before: Any = node.args[0]
    if not is_activation(before) or readers(before) != [node]:
        return
    if isinstance(editor.layer(before), QuantCat) and all(len(readers(part)) == 1 for part in before.args[0]):
        node.replace_all_uses_with(before)
        editor.graph.erase_node(node)
        for part in before.all_input_nodes:
            own = editor.after(part, str(node.target), [before])
            annotate(own, name=notes(node).name, selects=notes(node).selects)
            _move_up(editor, own, is_linear)
    elif _commutes(editor, before, is_linear):
        source = before.args[0]
        node.replace_all_uses_with(before)
        node.args, before.args = (source,), (node, *before.args[1:])
        before.prepend(node)
        notes(node).shape = notes(source).shape
        _move_up(editor, node, is_linear)


def _commutes(editor: Editor, before: Any, is_linear: bool) -> bool:
    layer = editor.layer(before)
    if not notes(before).selects or not is_activation(before.args[0]):
        return False
    if len(readers(before.args[0])) > 1:  # there is nothing to fuse it with
        return False
    if type(layer) in _DROPOUTS or called_name(before) in _DROPOUT_FUNCTIONS:  # in training it scales the values
        return is_linear
    return type(layer) in _SELECTING or called_name(before) in _SELECTING_FUNCTIONS


def replace_layers(editor: Editor, replace: Callable[[nn.Module, torch.Size], nn.Module | None]) -> None:
    convert_means(editor)
    for node in editor.nodes():
        layer, sources = editor.layer(node), node.all_input_nodes
        if not is_plain_layer(layer) or len(sources) != 1 or not is_activation(sources[0]):
            continue
        new = replace(layer, notes(sources[0]).shape)
        if new is not None and not isinstance(new, nn.Module):
            cause = f"the recipe's `replace` returned a {type(new).__name__}."
            raise PluginError(cause, "Return a new module, or None.", notes(node).name)
        if new is not None:
            editor.substitute(node, new)
            notes(node).selects = False
