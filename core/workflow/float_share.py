"""Warns of the tensors that `quantize` has left in float, where they are a large part of the file."""

from collections.abc import Collection

from torch import nn

from core.errors import some_of, warn
from core.nn import QuantEmbedding, WeightedLayer
from core.nn.composite import parameter_of
from core.quant.quantizers import RuleQuantizer
from core.workflow.summary import FLOAT_BITS

_LARGE_SHARE = 1 / 3


def warn_of_float_share(model: nn.Module, name: str, known: Collection[str]) -> None:
    """Only matrices count, and not those in the `known` layers, of which it has warned, or that an override chose."""
    stored, floats, held = 0, dict[str, int](), set[int]()
    for layer in model.modules():
        if isinstance(layer, WeightedLayer | QuantEmbedding):
            bits = layer.weight_quant.form.bits if isinstance(layer.weight_quant, RuleQuantizer) else FLOAT_BITS
            stored += layer.weight.numel() * bits
            held.add(id(parameter_of(layer, "weight")))
    remedy = "To quantize them, hold them in an `nn.Embedding`, and pass `embedding_bits=8`."
    for path, layer in model.named_modules():
        for key, x in layer.named_parameters(recurse=False):
            is_table = isinstance(layer, nn.Embedding) and not isinstance(layer, QuantEmbedding)  # even if it is tied
            if (
                x.dim() > 1
                and (is_table or id(x) not in held)
                and not any(f"{path}.".startswith(f"{each}.") for each in known)
            ):
                floats[f"{path}.{key}".lstrip(".")] = FLOAT_BITS * x.numel()
                remedy = "Pass `embedding_bits=8`." if is_table else remedy
    if (share := sum(floats.values()) / (stored + sum(floats.values()))) >= _LARGE_SHARE:
        largest = some_of(sorted(floats, key=lambda key: -floats[key]))
        cause = f"{share:.0%} of its weights' size, {sum(floats.values()) / 8e6:.3g} MB, stays in float: {largest}."
        warn(cause, remedy, name)
