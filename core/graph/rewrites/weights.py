"""Gives each product with a matrix of weights a quantized layer, whether the model calls a layer or a function."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from core.graph.module import Scope
from core.graph.notes import notes
from core.graph.recording.loops import LOOP_FUNCTIONS
from core.graph.rewrites.editor import Editor, called_name, is_activation
from core.graph.signatures import named_arguments
from core.nn import QuantConv1d, QuantConv2d, QuantEmbedding, QuantLinear
from core.nn.conversion import (
    LATER_LAYERS,
    MATRIX_LAYERS,
    composite_twin,
    embedding_twin,
    taking_over,
    transposed_twin,
    weighted_twin,
)
from core.nn.weighted import WeightedLayer
from core.tensor.nesting import leaves

_CONVOLUTIONS: dict[Any, type[QuantConv1d | QuantConv2d]] = {F.conv1d: QuantConv1d, F.conv2d: QuantConv2d}
_PRODUCTS = ("matmul", "mm", "addmm", "linear")
_OTHER_PRODUCTS = ("conv", "einsum", "bmm", "baddbmm", "bilinear", "tensordot", "rmatmul", *_PRODUCTS)


def convert_weighted(editor: Editor) -> None:
    made: dict[Any, str] = {}
    for node in editor.graph.find_nodes(op="call_module"):
        layer = editor.layer(node)
        if notes(node).only_when:  # it is never deployed
            continue
        if twin := None if isinstance(layer, LATER_LAYERS) else weighted_twin(layer):
            editor.swap(layer, twin)
        elif isinstance(layer, MATRIX_LAYERS) and not isinstance(layer, WeightedLayer):
            editor.left_in_float.append(notes(node).name)
    for node in editor.graph.find_nodes(op="call_module"):
        if isinstance(editor.layer(node), WeightedLayer):
            node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    editor.left_in_float += [notes(node).name for node in editor.graph.nodes if node.target in LOOP_FUNCTIONS]
    for node in editor.nodes():
        if called_name(node).startswith(_OTHER_PRODUCTS) and not _convert_call(editor, node, made):
            operands = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]
            matrices = [x for x in operands if len(notes(x).shape) > 1 and _is_static(x)]
            if any(notes(source).is_parameter for x in matrices for source in _sources(x)):
                editor.left_in_float.append(notes(node).name)
    editor.prune()


def convert_embeddings(editor: Editor) -> None:
    made: dict[Any, str] = {}
    for node in list(editor.graph.nodes):
        if notes(node).only_when:
            continue
        if twin := embedding_twin(layer := editor.layer(node)):
            editor.swap(layer, twin)
        elif node.target is F.embedding and (given := named_arguments(F.embedding, node.args, node.kwargs)):
            indices, weight = given.pop("input"), given.pop("weight")
            table, key = editor.tensor(weight), (weight, repr(given))
            if isinstance(table, nn.Parameter) and not any(isinstance(x, fx.Node) for x in given.values()):
                if key not in made:
                    twin = QuantEmbedding(table.shape[0], table.shape[1], **given, device="meta", weight_quant=None)
                    twin.weight = table
                    made[key] = _place(editor, node, twin, weight, None)
                editor.replace(node, made[key], indices)
    editor.prune()


def convert_later_layers(editor: Editor, takes: Callable[[nn.Module], bool]) -> dict[nn.Module, bool]:
    """Converts those of `LATER_LAYERS` whose twin it `takes`. Gives each twin, and whether its input is never negative.

    This comes after all else, so that the other quantizers keep their names and places in checkpoints.
    """
    twins: dict[nn.Module, bool] = {}
    for node in editor.graph.find_nodes(op="call_module"):
        layer = editor.layer(node)
        is_later = isinstance(layer, LATER_LAYERS) and not notes(node).only_when
        if is_later and (twin := weighted_twin(layer) or composite_twin(layer)) is not None and takes(twin):
            calls = editor.calls(layer)
            names = {notes(call).name for call in calls}
            editor.left_in_float = [name for name in editor.left_in_float if name not in names]
            twins[twin] = all(notes(call.all_input_nodes[0]).is_unsigned for call in calls)
            editor.swap(layer, twin)
    return twins


def _convert_call(editor: Editor, node: fx.Node, made: dict[Any, str]) -> bool:
    """`made` holds the layers of earlier calls, which serve equal ones again."""
    call = _read_call(node)
    if call is None:
        return False
    x, weight, bias, options = call
    is_transposed = options.pop("transposed", False)
    if is_transposed and isinstance(weight, fx.Node) and called_name(weight) in ("T", "t", "mT"):
        weight, is_transposed = weight.args[0], False
    rank = 2 if node.target not in _CONVOLUTIONS else len(notes(x).shape)
    if not is_activation(x) or any(isinstance(leaf, fx.Node) for leaf in leaves(options)):
        return False
    if not _comes_from_parameters(editor, weight) or not 2 <= len(notes(weight).shape) <= rank + (rank > 2):
        return False
    outputs = notes(weight).shape[is_transposed]
    if bias is not None and (not _is_static(bias) or notes(bias).shape != (outputs,)):
        return False
    computed = [each for each in (weight, bias) if each is not None and editor.tensor(each) is None]
    if not all(_is_spent(editor, each, node) for each in computed):
        return False
    if is_transposed and editor.tensor(weight) is not None and not _only_multiplied(editor, weight):
        return False
    key = (node.target if options else None, weight, bias, is_transposed, repr(options))
    if key not in made:
        layer = _build(node.target, _parameter(editor, weight), _parameter(editor, bias), is_transposed, options)
        made[key] = _place(editor, node, layer, weight, bias)
    editor.replace(node, made[key], x)
    return True


def _read_call(node: fx.Node) -> tuple[Any, Any, Any, dict[str, Any]] | None:
    """The input, the weight, the bias and the other options."""
    if not callable(node.target):
        return None
    if called_name(node) in ("matmul", "mm", "addmm"):
        *bias, x, weight = node.args if len(node.args) == 2 + (called_name(node) == "addmm") else (None, None)
        return None if node.kwargs or x is None else (x, weight, bias[0] if bias else None, {"transposed": True})
    given = named_arguments(node.target, node.args, node.kwargs)
    if given is None or (node.target is not F.linear and node.target not in _CONVOLUTIONS):
        return None
    return given.pop("input"), given.pop("weight"), given.pop("bias", None), given


def _build(function: Any, weight: Any, bias: Any, is_transposed: bool, options: dict[str, Any]) -> WeightedLayer:
    if is_transposed:
        return transposed_twin(weight, bias)
    outputs, inputs, *kernel = weight.shape
    layer: WeightedLayer
    if function in _CONVOLUTIONS:
        sizes = {name: tuple(x) * (len(kernel) // len(x)) for name, x in options.items() if isinstance(x, tuple | list)}
        inputs, options = inputs * options.get("groups", 1), options | sizes
        layer = _CONVOLUTIONS[function](inputs, outputs, tuple(kernel), **options, device="meta", weight_quant=None)
    else:
        layer = QuantLinear(inputs, outputs, device="meta", weight_quant=None)
    layer.weight, layer.bias = weight, bias
    return layer


def _place(editor: Editor, node: fx.Node, layer: nn.Module, weight: fx.Node, bias: fx.Node | None) -> str:
    """The layer takes the place of the module that holds `weight` and `bias` if it can, and so keeps their names."""
    computed = [each for each in (weight, bias) if each is not None and editor.tensor(each) is None]
    path, _, name = (f"{notes(node).scope}.weight" if weight in computed else str(weight.target)).rpartition(".")
    is_moved = weight not in computed and layer.weight is not editor.tensor(weight)  # it is transposed
    for each in [*computed, weight] if is_moved else computed:
        _forget(editor, each)
    if computed:
        editor.frozen.append(path or notes(node).name)
    owner = editor.root.get_submodule(path)
    held = [(getattr(owner, part, None), getattr(layer, part, None)) for part in ("weight", "bias")]
    if path and name == "weight" and isinstance(owner, Scope) and all(old is None or old is new for old, new in held):
        editor.swap(owner, taking_over(layer, owner, "weight", "bias"))
        return path
    name = "linear" if isinstance(layer, QuantLinear) else "embedding" if isinstance(layer, QuantEmbedding) else "conv"
    return editor.add(f"{notes(node).scope}.{name}", layer)


def _is_spent(editor: Editor, computed: fx.Node, call: fx.Node) -> bool:
    """Whether the parameters behind a computed weight serve nothing else, so that its value can take their place."""
    sources = _sources(computed)
    held = [id(x) for _, x in editor.root.named_parameters(remove_duplicate=False)]
    for source in sources:
        if source.op == "call_module":
            return False
        if isinstance(tensor := editor.tensor(source), nn.Parameter):
            owner = editor.root.get_submodule(str(source.target).rpartition(".")[0])
            if held.count(id(tensor)) > 1 or editor.calls(owner):
                return False
    trained = [source for source in sources if _comes_from_parameters(editor, source)]
    return all(user in sources or user is call for source in trained for user in source.users)


def _forget(editor: Editor, weight: fx.Node) -> None:
    """Removes the tensors that served only to make `weight`."""
    sources = _sources(weight)
    for source in sources:
        notes(source).has_effect = False
        tensor = editor.tensor(source)
        if tensor is not None and (isinstance(tensor, nn.Parameter) or set(source.users) <= set(sources)):
            path, _, name = str(source.target).rpartition(".")
            delattr(editor.root.get_submodule(path), name)


def _parameter(editor: Editor, node: fx.Node | None) -> Any:
    if node is None:
        return None
    own = editor.tensor(node)
    if isinstance(own, nn.Parameter):
        return own
    device = next(editor.root.parameters()).device
    value: Tensor = notes(node).value.to(device, memory_format=torch.contiguous_format, copy=True)
    return nn.Parameter(value, requires_grad=_comes_from_parameters(editor, node))


def _only_multiplied(editor: Editor, weight: fx.Node) -> bool:
    """Whether every use of a parameter is the same product, so that one layer can hold it in another layout."""
    holders = [x for _, x in editor.root.named_parameters(remove_duplicate=False) if x is editor.tensor(weight)]
    calls = [_read_call(user) for user in weight.users]
    is_same = all(call and call[1] is weight and call[2:] == calls[0][2:] and is_activation(call[0]) for call in calls)  # type: ignore[index]
    return len(holders) == 1 and is_same


def _sources(node: fx.Node) -> list[fx.Node]:
    """`node`, and all that it is computed from."""
    found = [node]
    for each in found:
        found += [source for source in each.all_input_nodes if source not in found]
    return found


def _is_static(node: Any) -> bool:
    """Whether it is a tensor that depends on nothing about the inputs, not even their sizes."""
    if not isinstance(node, fx.Node) or notes(node).varies or not notes(node).is_float:
        return False
    return all(source.op != "placeholder" for source in _sources(node))


def _comes_from_parameters(editor: Editor, node: Any) -> bool:
    return _is_static(node) and any(isinstance(editor.tensor(x), nn.Parameter) for x in _sources(node))
