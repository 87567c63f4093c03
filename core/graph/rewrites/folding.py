"""Folds batch norms into the layers before them, or makes quantized layers of them."""

import torch
from torch import fx, nn

from core._torch import BatchNorm
from core.graph.module import Scope
from core.graph.notes import notes
from core.graph.rewrites.editor import Editor, readers
from core.nn import QuantScaleBias
from core.nn.scale_bias import affine_of
from core.nn.weighted import WeightedLayer

_ROWS = 32  # of a weight at a time, since the product is taken in float64


def fold_batch_norms(editor: Editor) -> None:
    for node in editor.nodes():
        norm = editor.layer(node)
        if isinstance(norm, BatchNorm) and (layer := _foldable_into(editor, norm)) is not None:
            _fold(layer, norm)
            for call in editor.calls(norm):
                call.replace_all_uses_with(_source(editor, call))
                editor.graph.erase_node(call)
            rest = Scope() if norm._modules else nn.Identity()  # so that its neighbours keep their indices
            rest._modules.update(norm._modules)
            vars(rest)["_was_batch_norm"] = True  # so that the float model's checkpoint is refused
            editor.swap(norm, rest)


def convert_batch_norms(editor: Editor) -> dict[QuantScaleBias, BatchNorm]:
    """Gives each new layer's norm. One that needs its batch, or whose tensors the model also reads, stays as it is."""
    made = {}
    for node in editor.nodes():
        norm = editor.layer(node)
        if not isinstance(norm, BatchNorm) or notes(node).only_when:
            continue
        if norm.running_mean is None or _always_trains(editor, norm) or not editor.is_private(norm) or norm._modules:
            editor.left_in_float.append(notes(node).name)
            continue
        for call in editor.calls(norm):
            call.args, call.kwargs = (*call.args, *call.kwargs.values()), {}
        layer = QuantScaleBias.from_batch_norm(norm, weight_quant=None)
        editor.swap(norm, layer)
        made[layer] = norm
    return made


def _always_trains(editor: Editor, norm: BatchNorm) -> bool:
    return any(editor.program.held_modes.get(str(call.target)) for call in editor.calls(norm))


def _source(editor: Editor, call: fx.Node) -> fx.Node:
    """What a batch norm reads, past any `nn.Identity` that nothing else reads."""
    source: fx.Node = call.all_input_nodes[0]
    is_nothing = type(editor.layer(source)) is nn.Identity and len(readers(source)) == 1
    return _source(editor, source) if is_nothing else source


def _foldable_into(editor: Editor, norm: BatchNorm) -> WeightedLayer | None:
    """The layer whose every result goes to `norm` alone, and from which all of the norm's inputs come."""
    sources = [_source(editor, call) for call in editor.calls(norm)]
    layer = editor.layer(sources[0])
    if not isinstance(layer, WeightedLayer) or norm.running_mean is None or set(sources) != set(editor.calls(layer)):
        return None
    # With another rank, the norm's channels are not the layer's.
    if any(len(readers(x)) != 1 or len(notes(x).shape) != layer.weight.dim() for x in sources):
        return None
    modes = {notes(call).only_when for call in (*sources, *editor.calls(norm))}
    are_private = editor.is_private(layer) and editor.is_private(norm)
    return layer if are_private and not _always_trains(editor, norm) and len(modes) == 1 else None


def _fold(layer: WeightedLayer, norm: BatchNorm) -> None:
    weight, (gain, offset) = layer.weight, affine_of(norm)
    bias = offset if layer.bias is None else layer.bias.cpu() * gain + offset
    parts = layer.weight_by_output(weight.cpu()).split(_ROWS), gain.view(-1, *[1] * (weight.dim() - 1)).split(_ROWS)
    folded = layer.weight_as_stored(
        torch.cat([(rows * gains).to(weight.dtype) for rows, gains in zip(*parts, strict=True)])
    )
    trains_bias = weight.requires_grad if layer.bias is None else layer.bias.requires_grad
    layer.weight = nn.Parameter(folded.to(weight.device), weight.requires_grad)
    layer.bias = nn.Parameter(bias.to(weight.dtype).to(weight.device), trains_bias)
