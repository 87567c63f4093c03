"""Decides which modules are single nodes, and gives each such node a layer that can run on its own."""

from typing import Any

from torch import fx, nn

from core._torch import comes_from
from core.graph.isolation import bare
from core.graph.notes import annotate, notes
from core.graph.scripted import is_scripted
from core.nn import QuantEltwiseAdd, QuantIdentity, QuantLayer, QuantMatMul
from core.nn.composite import CompositeLayer
from core.quant import Quantizer

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_leaf(module: nn.Module, handled: tuple[type, ...]) -> bool:
    """Quantized layers, layers that a target handles, and torch's own layers with nothing of these inside.

    A subclass that gives one of torch's layers another `forward` is opened, unless it is handled itself.
    """
    if isinstance(module, CompositeLayer):  # a handler for the float layer would drop the quantizers inside
        return any(issubclass(cls, CompositeLayer) and isinstance(module, cls) for cls in handled)
    whole = (QuantLayer, Quantizer, *handled)
    for cls in whole:
        is_torchs = comes_from(cls, "torch.nn") and cls is not nn.Module
        if isinstance(module, cls) and not (is_torchs and overrides_forward(module, cls)):
            return True
    is_torch_layer = comes_from(type(module), "torch.nn.modules") and not isinstance(module, _CONTAINERS)
    return is_torch_layer and not any(isinstance(child, whole) for child in module.modules())


def is_trainable_leaf(module: nn.Module) -> bool:
    """Quantized layers, TorchScript, and those of torch's layers that are not built from others.

    A float layer whose weight is computed, as under pruning or `weight_norm`, is opened too.
    """
    if isinstance(module, QuantLayer | CompositeLayer | Quantizer) or is_scripted(module):
        return True
    is_simple = not module._modules or isinstance(module, nn.MultiheadAttention)
    return is_leaf(module, ()) and is_simple and not weight_hooks(module)


def weight_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks with which torch's utilities compute a weight before each call."""
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if comes_from(type(hook), "torch.nn.utils")}


def overrides_forward(layer: nn.Module, base: type) -> bool:
    """Whether `layer` may compute something other than `base` does."""
    if "forward" in vars(layer):
        return True
    below = type(layer).__mro__[: type(layer).__mro__.index(base)]
    foreign = [cls for cls in below if not comes_from(cls, "core", "torch")]
    return any(name in vars(cls) for cls in foreign for name in ("forward", "compute", "apply_weight"))


def detach_layers(graph: fx.Graph) -> None:
    """Gives each layer's node a bare copy of the layer, and each `input_quant` and `output_quant` a node of its own.

    What the hooks did is already in the graph. A split-off quantizer becomes a QuantIdentity, named after its layer,
    with its slot as its `part`. A target then needs one handler for all three, and a check can look between them.
    """
    for node in graph.find_nodes(op="call_module"):
        layer = notes(node).layer
        if isinstance(layer, Quantizer):
            layer, node.args, node.kwargs = QuantIdentity(bare(layer)).eval(), node.args[:1], {}
        notes(node).layer = layer = bare(layer)
        if getattr(layer, "inplace", False):
            layer.inplace = False
        if isinstance(layer, QuantLayer):
            layer.return_quant_tensor = True
            if comes_from(type(layer).forward, "core"):  # another forward may use them in another way
                _split_quantizers(node, layer)


def _split_quantizers(node: fx.Node, layer: QuantLayer) -> None:
    graph = node.graph

    def quantized(source: fx.Node, slot: str) -> fx.Node:
        new = graph.create_node("call_module", f"{node.target}.{slot}", (source,), name="layer")
        alone = QuantIdentity(getattr(layer, slot), return_quant_tensor=True).eval()
        return annotate(new, node, layer=alone, part=slot, marks=())

    if layer.input_quant is not None:
        count = 2 if isinstance(layer, QuantEltwiseAdd) else 1
        with graph.inserting_before(node):
            node.args = (*fx.map_arg(node.args[:count], lambda x: quantized(x, "input_quant")), *node.args[count:])
        layer.input_quant = None
    if isinstance(layer, QuantMatMul) and layer.other_quant is not None:
        with graph.inserting_before(node):
            node.update_arg(1, quantized(node.args[1], "other_quant"))  # type: ignore[arg-type]
        layer.other_quant = None
    if layer.output_quant is not None:
        with graph.inserting_after(node):
            new = quantized(node, "output_quant")
        notes(new).marks, notes(node).marks = notes(node).marks, ()
        node.replace_all_uses_with(new, lambda user: user is not new)
        layer.output_quant = None
