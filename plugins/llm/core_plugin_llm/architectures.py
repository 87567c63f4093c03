"""The families of models that both targets take, and what their files hold."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from core import Problem, QuantTensor, UnsupportedError
from core.nn import QuantEmbedding, QuantLayer, QuantLinear

_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "GPT2LMHeadModel")


def require_family(model: Any) -> None:
    """A subclass may compute something else, which no consumer would."""
    kind = type(model)
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("transformers."):
        raise unknown_family(kind.__name__)
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedError("its checkpoint is already quantized.", "Load the float checkpoint.", kind.__name__)


def require_listed(names: list[str] | None) -> None:
    """`names` are the `architectures` of a configuration."""
    if names and names[0] not in _CLASSES:
        raise unknown_family(names[0])


def unknown_family(name: str) -> UnsupportedError:
    remedy = (
        f"Pass one of transformers' {', '.join(_CLASSES)}. Merge any adapter first. `quantize_layers` takes others."
    )
    return UnsupportedError("this target does not know the architecture.", remedy, name)


def is_gpt2(model: Any) -> bool:
    return bool(model.config.model_type == "gpt2")


def is_table(model: Any, path: str) -> bool:
    """Whether it is an embedding or the head."""
    layer = model.get_submodule(path)
    return isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor | QuantTensor]]:
    """What the model computes with, one tensor at a time. A linear layer's weight has a row for each output."""
    for path, layer in model.named_modules():
        if "_quant" not in path:
            for name, x in layer.named_parameters(recurse=False):
                is_quantized = name == "weight" and getattr(layer, "weight_quant", None) is not None
                yield f"{path}.{name}", layer.quant_weight() if is_quantized else x.detach()


def values_of(x: Tensor | QuantTensor) -> Tensor:
    return (x.value if isinstance(x, QuantTensor) else x).detach().cpu()


def structure_problems(model: Any, target: str) -> Iterator[Problem]:
    remedy = f"Make the model with `core.quantize(model, '{target}')`."
    layers = {path: x for path, x in model.named_modules() if isinstance(x, QuantLayer)}
    if not any(getattr(x, "weight_quant", None) for x in layers.values()):
        yield Problem(type(model).__name__, "nothing in it is quantized.", remedy)
    if kinds := {x.dtype for x in model.parameters()} - {torch.float32}:
        yield Problem(
            type(model).__name__, f"it is {kinds.pop()}, which does not hold the file's values.", "Call `.float()`."
        )
    for path, layer in model.named_modules():
        slots = [slot for slot in ("input_quant", "bias_quant", "output_quant") if getattr(layer, slot, None)]
        is_foreign = not type(layer).__module__.startswith(("transformers.", "torch.nn.", "core.quant."))
        if slots:
            yield Problem(path, f"it has an `{slots[0]}`, but the file holds weights alone.", "Set that to None.")
        elif is_foreign and "_quant" not in path and not isinstance(layer, QuantLinear | QuantEmbedding):
            yield Problem(
                path, f"the consumer has no {type(layer).__name__}.", "Merge it into the weights, or remove it."
            )
        elif type(layer).__name__ == "Conv1D":
            yield Problem(path, "it holds its weight transposed.", remedy)
