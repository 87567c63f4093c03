"""What a target wants of a float model that is quantized for it."""

from collections.abc import Callable

import attrs
import torch
from torch import nn

from core._options import require, strict_options
from core.quant.learned_bits import LearnedBits
from core.quant.scale_rules import Learned
from core.quant.specs import Binary, Int, IntBias, Spec

# From here up, clipping a weight gains next to nothing.
_WIDE_WEIGHT_BITS = 7


@strict_options
@attrs.frozen(kw_only=True)
class Recipe:
    """Tells `core.quantize` which formats to use, where quantizers go and which tensors share a scale.

    Under every recipe, the weights and the input of each convolution and linear layer are quantized.

    Attributes:
        weight: The weights' spec, whose `bits` the caller's replace. Below 7 bits, `scale=None` means `Learned()`.
            Its `pair_limit` holds at its own width, and not for depthwise or transposed convolutions.
        low_bit_weight: Takes the place of `weight` below 7 bits, if it is not None.
        activation: The same as `weight`, for activations. With `signed=None`, a tensor that is never negative is
            unsigned, and has no zero point.
        bias: The spec of a bias, or None. An `IntBias` serves the layers with quantized weights and one input scale.
        fold_batch_norm: Whether a batch norm becomes part of the layer before it, wherever that is the same.
        activate_early: Whether a ReLU, leaky or clipping, moves ahead of the max pools, dropouts, flattening and
            `cat` before it, to the layer that it can be fused with. The model computes the same.
        replace: Gives the target's own version of a torch layer without weights, or None to keep it. It is asked for
            each call, with the shape of the input. A mean over an image is shown to it as `AdaptiveAvgPool2d(1)`,
            and a window that the model works out from sizes is fixed at the example's.
        quantize_inputs_of: Further classes of layers whose inputs are quantized. A sum is a `QuantEltwiseAdd`.
        quantize_results_of: The classes of layers whose results are quantized, after the activation if one alone reads
            the result: a ReLU, a clipping one, or a `QuantActivation` from `replace`.
        quantize_late: Whether any other tensor is rounded only where such a layer reads it, rather than where it is
            made. That suits a file which has no node that only rounds.
        share_add_scale: Whether the two inputs of a sum are put on one grid.
        share_cat_scale: The same for the inputs of `cat`.
        float_joins: Whether a sum that only a softmax reads, and a `cat` that only the caller does, share no scale
            after all. Their inputs, such as scores and a mask, can differ too much in size.
        integer_joins: Whether a sum, a `cat`, an average pool or a gate's product of quantized tensors gets a quantized
            result, if that leads on to a layer with weights. The target can then run it as an integer kernel. A SiLU
            becomes a sigmoid and a product. A gate, which is a sigmoid or a hard one, gets 8 bits from 0 to 1.
        integer_only: Whether the target has no float arithmetic between layers. Then pools get quantized inputs too,
            and all readers of a quantized tensor get the quantized values.
        quantize_all: Whether every tensor is quantized, the model's inputs and outputs too, as for a file of integer
            operators alone. It takes the place of the other options on where quantizers go. Every function becomes a
            quantized layer, a batch norm that cannot be folded a `QuantScaleBias`, and the inputs of `cat` share a
            grid. A layer from `replace` keeps the `act_quant` that it has.
        channel_gains: Whether `ptq` may multiply a linear layer's float input by a constant for each feature, where
            no layer before can take those factors. The target must then run that product.
        run_time_input: Where there are no calibrated activations, gives the spec for a layer's input, or None. It gets
            the layer, its weight's spec, the caller's `act_bits`, and how many layers with weights read that input.
            `act_bits` is None for weights alone: the answer is then how the target rounds inputs unasked. Without
            this function, `dynamic=True` means a scale for each token.
    """

    weight: Int = attrs.field(default=Int(8, per_channel=True))
    low_bit_weight: Int | None = None
    activation: Int = attrs.field(default=Int(8))
    bias: Spec | None = attrs.field(default=IntBias())
    fold_batch_norm: bool = True
    activate_early: bool = False
    replace: Callable[[nn.Module, torch.Size], nn.Module | None] | None = None
    quantize_inputs_of: tuple[type[nn.Module], ...] = ()
    quantize_results_of: tuple[type[nn.Module], ...] = ()
    quantize_late: bool = False
    share_add_scale: bool = False
    share_cat_scale: bool = False
    float_joins: bool = False
    integer_joins: bool = False
    integer_only: bool = False
    quantize_all: bool = False
    channel_gains: bool = False
    run_time_input: Callable[[nn.Module, Spec, int | LearnedBits | None, int], Spec | None] | None = None

    def __attrs_post_init__(self) -> None:
        for option, value in attrs.asdict(self, recurse=False).items():
            if option in ("weight", "low_bit_weight", "activation"):
                is_unset = value is None and option == "low_bit_weight"
                require(isinstance(value, Int) or is_unset, self, option, value, "an `Int` spec")
            elif option == "bias":
                require(value is None or isinstance(value, Spec), self, option, value, "a spec or None")
            elif option in ("replace", "run_time_input"):
                require(value is None or callable(value), self, option, value, "a function or None")
            elif option.endswith("_of"):
                holds = isinstance(value, tuple) and all(isinstance(each, type) for each in value)
                require(holds, self, option, value, "a tuple of layer classes")
            else:
                require(isinstance(value, bool), self, option, value, "True or False")

    def weight_spec(self, bits: int | LearnedBits) -> Spec:
        """The spec for weights of this width. One bit is `Binary`."""
        is_low = isinstance(bits, int) and bits < _WIDE_WEIGHT_BITS
        like = (self.low_bit_weight if is_low else None) or self.weight
        if bits == 1:
            return Binary(per_channel=like.per_channel, power_of_two=like.power_of_two)
        limit = like.pair_limit if bits == like.bits and not is_low else None
        return attrs.evolve(like, bits=bits, scale=like.scale or (Learned() if is_low else None), pair_limit=limit)

    def activation_spec(self, bits: int | LearnedBits, signed: bool) -> Spec:
        """The spec for an activation of this width. `signed` says whether it can be negative."""
        like = self.activation
        if not signed and like.signed is None:
            return attrs.evolve(like, bits=bits, signed=False, symmetric=True)
        if bits == 1:
            return Binary(scale=like.scale or Learned(), power_of_two=like.power_of_two)
        return attrs.evolve(like, bits=bits)
