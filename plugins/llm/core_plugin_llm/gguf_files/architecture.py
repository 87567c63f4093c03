"""How llama.cpp describes each family, and what it cannot compute."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor

from core import UnsupportedError
from core_plugin_llm.architectures import head_size, is_gpt2

_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
_GPT2_SETTINGS = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def name_of(config: Any) -> str:
    return _NAMES[config.model_type]


def require_settings(model: Any) -> None:
    config = model.config
    allowed: dict[str, tuple[Any, ...]] = dict(_GPT2_SETTINGS) if is_gpt2(model) else {"hidden_act": ("silu", "swish")}
    found = {name: getattr(config, name) for name in allowed}
    if not is_gpt2(model):
        found |= {name: config.rope_parameters.get(name) for name in ("rope_type", "partial_rotary_factor")}
        allowed["rope_type"] = None, "default", "linear", *["llama3"] * (name_of(config) == "llama")
        allowed["partial_rotary_factor"] = None, 1
    if name_of(config).startswith("qwen"):
        found["attention_bias"] = config.model_type == "qwen3" and config.attention_bias
        found["head_dim"] = head_size(config) if config.model_type == "qwen2" else None
        allowed |= {"attention_bias": (False,), "head_dim": (None, config.hidden_size // config.num_attention_heads)}
    for name, value in found.items():
        if value not in allowed[name]:
            cause = f"its `{name}` is {value!r}, which this target cannot describe to llama.cpp."
            raise UnsupportedError(cause, "Use the target 'compressed_tensors'.", type(model).__name__)


def context_of(config: Any) -> int:
    """Within a sliding window, attention is the usual one."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return int(min(config.max_position_embeddings, (slides and getattr(config, "sliding_window", None)) or 2**31))


def describe(writer: Any, model: Any) -> None:
    config = model.config
    writer.add_name(str(model.name_or_path).rstrip("/").rpartition("/")[2] or type(model).__name__)
    writer.add_context_length(context_of(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(len(model.get_input_embeddings().weight))
    if is_gpt2(model):
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_size(config))
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    if config.rope_parameters.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(config.rope_parameters["factor"]))


def further_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Llama 3's scaling is a divisor for each frequency."""
    if not is_gpt2(model) and model.config.rope_parameters.get("rope_type") == "llama3":
        size, scaled = head_size(model.config), type(model.base_model.rotary_emb)(model.config).inv_freq
        yield (
            "rope_freqs.weight",
            model.config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled,
        )


def tensor_names(config: Any) -> Any:
    """A function from the model's name for a tensor to the file's."""
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == name_of(config))
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    return lambda name: table.get_name(name, (".weight", ".bias"))


def row_order(config: Any, name: str, rows: int) -> Any:
    """Llama's rotary embedding pairs neighbours there, and the halves of a head in transformers."""
    if name_of(config) != "llama" or not name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
        return slice(None)
    return torch.arange(rows).view(-1, 2, head_size(config) // 2).mT.flatten().numpy()
