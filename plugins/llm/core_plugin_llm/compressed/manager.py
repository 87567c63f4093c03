"""The manager of the `compressed_tensors` target."""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from core import Problem, QuantTensor, UnsupportedError, Verification
from core_plugin_llm import base
from core_plugin_llm.architectures import head_size, is_gpt2, is_table, is_tied, tensors_of
from core_plugin_llm.base import Calls, LanguageModelManager
from core_plugin_llm.compressed import formats


class CompressedTensorsManager(LanguageModelManager):
    """A folder that transformers' `from_pretrained` loads, with 4-bit or 8-bit groups, or FP8.

    GPT-2 is written as the GPTBigCode that computes the same, since the format has no place for its `Conv1D`.

    Args:
        tokenizer: The model's, from `AutoTokenizer`. It is saved in the folder too.
    """

    name, writes_folder = "compressed_tensors", True

    @classmethod
    def accept(cls, model: Any) -> None:
        super().accept(model)
        if is_gpt2(model) and model.config.scale_attn_by_inverse_layer_idx:
            cause = "the format holds GPT-2 as GPTBigCode, which has no `scale_attn_by_inverse_layer_idx`."
            raise UnsupportedError(cause, "Use `core.quantize_layers`, and serve it in PyTorch.", type(model).__name__)

    @classmethod
    def spec_for(cls, model: nn.Module, path: str, wanted: Any) -> Any:
        if is_table(model, path):
            return None
        return formats.nearest_format(wanted, path, model.get_parameter(f"{path}.weight").shape[1])

    def problems(self, model: Any) -> Iterator[Problem]:
        yield from super().problems(model)
        first = None
        for name, x in tensors_of(model):
            if not isinstance(x, QuantTensor):
                continue
            path, scheme = name.rpartition(".")[0], formats.scheme_of(x)
            first = first or scheme
            if is_table(model, path):
                yield Problem(path, "this target keeps the embeddings and the head in float.", "Remove its quantizer.")
            elif is_gpt2(model) and scheme not in (first, None):
                remedy = "Give all layers one format, with a `group_size` that divides their inputs."
                yield Problem(path, "transformers loads only one scheme for this architecture.", remedy)
            elif scheme is None:
                remedy = "Use `Int` of 4 or 8 bits, or `Float('e4m3fn')`, with groups that divide its inputs."
                yield Problem(path, f"no scheme of compressed-tensors holds its {x.grid.name} weights.", remedy)

    def write_to(self, model: Any, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        targets: dict[str, list[str]] = {}
        for name, x in tensors_of(model):
            layer, rows = name.rpartition(".")[0], _row_order(model, name)
            if isinstance(x, QuantTensor):
                targets.setdefault(json.dumps(formats.scheme_of(x)), []).append(layer)
                tensors |= {f"{layer}.{key}": part for key, part in formats.stored(x, rows, is_gpt2(model)).items()}
            elif name != "lm_head.weight" or not is_tied(model):
                tensors[name] = formats.narrowest(x.cpu()[rows])
        config = _config(model)
        ignored = [
            name
            for name, x in model.named_modules()
            if isinstance(x, nn.Linear) and f"{name}.weight_scale" not in tensors
        ]
        config.quantization_config = _description(targets, ignored)
        # Its loader looks for a `weight` in each layer, so they are unpacked first: by one scheme, in the scales' type.
        if is_gpt2(model):
            config.quantization_config["dequantize"] = True
        config.save_pretrained(path)
        model.generation_config.to_json_file(path / "generation_config.json")
        contiguous = {name: x.contiguous() for name, x in tensors.items()}
        safetensors.torch.save_file(contiguous, path / "model.safetensors", {"format": "pt"})
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(path)

    def verify(self, model: Any, path: Path, calls: Calls | None) -> Verification:
        consumer, packages = _loaded(path), ("transformers", "compressed-tensors")
        executor = " with ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
        base.logits_of(consumer, {"input_ids": base.sample_tokens(model)[:, :1]})  # the first call unpacks the weights

        def read(name: str) -> tuple[str, Tensor]:
            x, rows = consumer.get_parameter(name).detach(), _row_order(model, name)
            return name, x if isinstance(rows, slice) else x[rows.argsort()]

        self.require_equal(model, map(read, base.tensor_names(model)))
        return base.compared(consumer, model, calls, executor)

    def run(self, model: Any, *inputs: Any, **named: Any) -> Any:
        return _loaded(model)(*inputs, **named)


def _loaded(path: Path) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(path).eval()


def _config(model: Any) -> Any:
    import transformers

    settings = model.config.to_dict() | {"dtype": torch.float32, "tie_word_embeddings": is_tied(model)}
    if not is_gpt2(model):
        return type(model.config).from_dict(settings | {"architectures": [type(model).__name__]})
    known = transformers.GPTBigCodeConfig().to_dict().keys() - {"model_type"} | {"dtype"}
    settings |= {"architectures": ["GPTBigCodeForCausalLM"], "multi_query": False}
    return transformers.GPTBigCodeConfig(**{name: value for name, value in settings.items() if name in known})


def _row_order(model: Any, name: str) -> Any:
    """GPTBigCode holds each head's query, key and value together."""
    if not is_gpt2(model) or ".c_attn." not in name:
        return slice(None)
    return torch.arange(3 * model.config.hidden_size).view(3, -1, head_size(model.config)).transpose(0, 1).flatten()


def _description(targets: dict[str, list[str]], ignored: list[str]) -> dict[str, Any]:
    """`targets` has the layers of each scheme, under its JSON."""
    groups = [
        {"targets": layers if len(targets) > 1 else ["Linear"], "weights": scheme, "format": formats.format_of(scheme)}
        for scheme, layers in zip(map(json.loads, targets), targets.values(), strict=True)
    ]
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    }
