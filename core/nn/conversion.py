"""Makes quantized layers from torch's. Each starts with no quantizer, and holds the float layer's own parameters."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from torch import nn

from core._torch import Conv, comes_from, conv_forward
from core.nn.attention import QuantMultiheadAttention
from core.nn.composite import CompositeLayer, QuantProjection
from core.nn.conv import QuantConv1d, QuantConv2d, QuantConv3d
from core.nn.conv_transpose import QuantConvTranspose1d, QuantConvTranspose2d, QuantConvTranspose3d
from core.nn.embedding import QuantEmbedding
from core.nn.linear import QuantLinear, QuantTransposedLinear
from core.nn.recurrent import QuantGRU, QuantLSTM, QuantRNN
from core.nn.weighted import WeightedLayer

_Module = TypeVar("_Module", bound=nn.Module)

# Layers with a matrix of weights, whether or not they have a quantized twin.
MATRIX_LAYERS = (nn.Linear, nn.Bilinear, Conv, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_TWINS: dict[type[nn.Module], Callable[..., WeightedLayer]] = {
    nn.Linear: QuantLinear,
    nn.Conv1d: QuantConv1d,
    nn.Conv2d: QuantConv2d,
    nn.ConvTranspose1d: QuantConvTranspose1d,
    nn.ConvTranspose2d: QuantConvTranspose2d,
    nn.Conv3d: QuantConv3d,
    nn.ConvTranspose3d: QuantConvTranspose3d,
}
_COMPOSITES: dict[type[nn.Module], type[CompositeLayer]] = {
    nn.MultiheadAttention: QuantMultiheadAttention,
    nn.RNN: QuantRNN,
    nn.GRU: QuantGRU,
    nn.LSTM: QuantLSTM,
}
# The first release left these in float, so its checkpoints have no quantizers for them.
LATER_LAYERS = (nn.Conv3d, nn.ConvTranspose3d, *_COMPOSITES)


def weighted_twin(layer: nn.Module) -> WeightedLayer | None:
    """The twin of a convolution or a linear layer, with its attributes and hooks. None if it computes otherwise."""
    base = _base_of(layer, _TWINS)
    if base is None or (base is not nn.Linear and conv_forward(type(layer)) is not conv_forward(base)):
        return None
    sizes = (1, 1) if base is nn.Linear else (1, 1, 1)
    twin = _TWINS[base](*sizes, device="meta", weight_quant=None)
    twin._parameters.clear()
    return taking_over(twin, layer)


def embedding_twin(layer: nn.Module) -> QuantEmbedding | None:
    if _base_of(layer, [nn.Embedding]) is None:
        return None
    twin = QuantEmbedding(1, 1, device="meta", weight_quant=None)
    twin._parameters.clear()
    return taking_over(twin, layer)


def composite_twin(layer: nn.Module) -> CompositeLayer | None:
    """The twin of an attention or a recurrent layer."""
    base = _base_of(layer, _COMPOSITES)
    if base is None or any(
        _base_of(child, [nn.Linear]) is None or child._forward_pre_hooks for child in layer.children()
    ):
        return None
    twin = object.__new__(_COMPOSITES[base])
    nn.Module.__init__(twin)
    taking_over(twin, layer).compose()
    return twin


def _base_of(layer: nn.Module, bases: Iterable[type[nn.Module]]) -> type[nn.Module] | None:
    """The first of `bases` that computes what the layer does."""
    base = next((cls for cls in bases if isinstance(layer, cls)), None)
    if base is None or nn.utils.parametrize.is_parametrized(layer):
        return None
    return base if type(layer).forward is base.forward and "forward" not in vars(layer) else None


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether it is the `Conv1D` of transformers: a linear layer whose weight has the shape (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and comes_from(type(layer), "transformers")


def transposed_twin(weight: nn.Parameter, bias: nn.Parameter | None) -> QuantTransposedLinear:
    """`weight` has the shape (inputs, outputs). The twin's is a new parameter on the same memory."""
    twin = QuantTransposedLinear(weight.shape[0], weight.shape[1], device="meta", weight_quant=None)
    twin.weight, twin.bias = nn.Parameter(weight.detach().T, weight.requires_grad), bias
    return twin


def taking_over(new: _Module, old: nn.Module, *dropped: str) -> _Module:
    """Gives `new` the attributes, hooks, tensors and children of `old`, apart from the tensors named in `dropped`."""
    for name, value in vars(old).items():
        if name in ("_parameters", "_buffers", "_modules"):
            members: dict[str, Any] = {key: item for key, item in value.items() if key not in dropped}
            vars(new)[name].update(members)
        else:
            vars(new)[name] = value
    return new


def tie_of(layer: WeightedLayer) -> Hashable:
    """Layers with the same one can share a quantizer. A transposed convolution has other outputs in the same weight."""
    if isinstance(layer, QuantProjection):
        return layer
    return id(layer.weight), getattr(layer, "transposed", False) and layer.weight_layout.groups
