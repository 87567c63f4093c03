"""Warns of the tensors that `quantize` has left in float, where they are a large part of the file."""

import torch.nn.functional as F
from torch import fx, nn

from core.errors import some_of, warn
from core.nn import QuantEmbedding, WeightedLayer
from core.quant.quantizers import RuleQuantizer
from core.workflow.summary import FLOAT_BITS

_LARGE_SHARE = 1 / 3


def warn_of_float_share(model: fx.GraphModule, name: str, has_warned: bool) -> None:
    """Embeddings count and, unless `quantize` `has_warned` of float weights already, other matrices that it reads."""
    stored, floats, remedy = 0, dict[str, int](), "To quantize a table, hold it in an `nn.Embedding`."
    for layer in model.modules():
        if isinstance(layer, WeightedLayer | QuantEmbedding):
            quantizer = layer.weight_quant
            stored += layer.weight.numel() * (
                quantizer.form.bits if isinstance(quantizer, RuleQuantizer) else FLOAT_BITS
            )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for node in model.graph.nodes:
        path = str(node.target)
        if node.op == "call_module" and type(layer := model.get_submodule(path)) is nn.Embedding:
            floats[f"{path}.weight"], remedy = FLOAT_BITS * layer.weight.numel(), "Pass `embedding_bits=8`."
        elif node.op == "get_attr" and path in parameters and parameters[path].dim() > 1 and not has_warned:
            floats[path] = FLOAT_BITS * parameters[path].numel()
            remedy = "Pass `embedding_bits=8`." if any(user.target is F.embedding for user in node.users) else remedy
    size = sum(floats.values())
    if size >= _LARGE_SHARE * (stored + size):
        largest = some_of(sorted(floats, key=lambda key: -floats[key]))
        warn(
            f"{size / (stored + size):.0%} of its weights' size stays in float, {size // 8:,} bytes: {largest}.",
            remedy,
            name,
        )
