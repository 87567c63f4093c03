"""Leaves room for equalization in front of the quantizers that feed linear layers."""

from typing import Any

from core.graph.notes import notes
from core.graph.rewrites.editor import Editor, is_activation, readers
from core.nn import QuantIdentity, QuantLayer, QuantLinear
from core.nn.gain import SUFFIX, ChannelGain

_TOKEN_RANK = 3


def add_gains(editor: Editor) -> None:
    """For tokens that a float operation has made, such as a norm or a GELU."""
    for node in editor.nodes():
        layer, source = editor.layer(node), next(iter(node.all_input_nodes), None)
        if isinstance(layer, QuantIdentity):
            linears: list[Any] = [x for x in readers(node) if isinstance(editor.layer(x), QuantLinear)]
        else:
            linears = [node] if isinstance(layer, QuantLinear) and layer.input_quant is not None else []
        if not linears or source is None or not is_activation(source) or source.op == "placeholder":
            continue
        shape = notes(source).shape
        if len(shape) >= _TOKEN_RANK and not isinstance(editor.layer(source), QuantLayer):
            editor.after(source, editor.add(f"{linears[0].target}{SUFFIX}", ChannelGain(shape[-1])), [node])
