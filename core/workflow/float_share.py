"""Warns of the tensors that `quantize` has left in float, where they are a large part of the file."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, fx, nn

from core.errors import some_of, warn
from core.graph.sites.costs import FLOAT_BITS
from core.nn import QuantEmbedding, WeightedLayer
from core.quant.quantizers import RuleQuantizer

_LARGE_SHARE = 1 / 3
_OPTION = "Pass `embedding_bits=8`."
_BAG = "In place of `nn.EmbeddingBag`, sum or average the result of an `nn.Embedding`, and pass `embedding_bits=8`."
_READ = "If it is a table, look its rows up by calling an `nn.Embedding`, and pass `embedding_bits=8`."


def warn_of_float_share(model: fx.GraphModule, name: str, has_warned: bool) -> None:
    """Embeddings count and, unless `quantize` `has_warned` of float weights already, other matrices that it reads."""
    stored = 0
    for layer in model.modules():
        if isinstance(layer, WeightedLayer | QuantEmbedding):
            bits = layer.weight_quant.form.bits if isinstance(layer.weight_quant, RuleQuantizer) else FLOAT_BITS
            stored += layer.weight.numel() * bits
    floats = {path: (FLOAT_BITS * x.numel(), remedy) for path, x, remedy in _float_matrices(model, not has_warned)}
    size = sum(bits for bits, _ in floats.values())
    if size >= _LARGE_SHARE * (stored + size):
        largest = sorted(floats, key=lambda path: -floats[path][0])
        share = 100 * size // (stored + size)
        cause = f"{share}% of its weights' size stays in float, {size // 8:,} bytes: {some_of(largest)}."
        warn(cause, floats[largest[0]][1], name)


def _float_matrices(model: fx.GraphModule, also_read: bool) -> Iterator[tuple[str, Tensor, str]]:
    """Each with its path, and the way to quantize it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for node in model.graph.nodes:
        path = str(node.target)
        if node.op == "call_module":
            layer = model.get_submodule(path)
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and not isinstance(layer, QuantEmbedding):
                yield f"{path}.weight", layer.weight, _OPTION if isinstance(layer, nn.Embedding) else _BAG
        elif node.op == "get_attr" and path in parameters and parameters[path].dim() > 1 and also_read:
            yield path, parameters[path], _OPTION if any(user.target is F.embedding for user in node.users) else _READ
