"""The manager of the `gguf` target."""

import copy
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from core import Problem, QuantTensor, UnsupportedError, Verification, VerificationError
from core_plugin_llm import base
from core_plugin_llm.architectures import is_table, is_tied, tensors_of, values_of
from core_plugin_llm.base import REPORT_IT, Calls, LanguageModelManager, relative_error
from core_plugin_llm.gguf_files import architecture, formats, llama_cpp
from core_plugin_llm.gguf_files.vocabulary import Vocabulary
from core_plugin_llm.loading import leading_tokens

# llama.cpp rounds each layer's input to 8 bits, and its cache to float16. The manual has the measurements.
_BOUND = 0.15
_LENGTH = 64
_ROWS = 4096  # read back at a time
_TEXT = """The harbour's ferry didn't leave until 19:45 on 3 March 2021, so we paid 1,250.75 for two rooms (twice!).
"Where are you going?" she asked. I'd no idea.  Über den Fluß, café, 東京, Москва: all of them looked far away.

def mean(values):
    return sum(values) / len(values)\t# 100% of them
Light travels faster than sound, which is why thunder follows lightning. The first of these was measured long ago.
"""
_FILE_TYPES = {"MXFP4": "MOSTLY_MXFP4_MOE", "F32": "ALL_F32"}
_POSITIONS = "transformer.wpe"


class GGUFManager(LanguageModelManager):
    """A GGUF file for llama.cpp, in Q4_0, Q4_1, Q5_0, Q8_0 or MXFP4.

    Args:
        tokenizer: The model's, from `AutoTokenizer`. Without it the file takes token ids, and no text.
    """

    name = "gguf"

    @classmethod
    def accept(cls, model: nn.Module) -> None:
        super().accept(model)
        architecture.require_settings(model)

    @classmethod
    def spec_for(cls, model: nn.Module, path: str, wanted: Any) -> Any:
        if path == _POSITIONS:
            return None
        if (inputs := model.get_parameter(f"{path}.weight").shape[1]) % formats.BLOCK:
            base.warn_of_wider_format(path, inputs, formats.BLOCK, "float")
            return None
        return formats.Q8_0 if wanted is None else formats.nearest_format(wanted)

    def problems(self, model: Any) -> Iterator[Problem]:
        yield from super().problems(model)
        name, config = type(model).__name__, model.config
        for path, x in tensors_of(model):
            if isinstance(x, QuantTensor) and formats.format_of(x) is None:
                groups = f"in groups of {x.grid.block[1]}" if x.grid.block else "without groups"
                cause = f"no format of GGUF holds its {x.grid.name} weights {groups}, with these scales."
                yield Problem(path.rpartition(".")[0], cause, "Use 4, 5 or 8 bits, or MXFP4, in groups of 32.")
        if (context := architecture.context_of(config)) < config.max_position_embeddings:
            message = f"llama.cpp has no sliding window for it, so the file's context is {context} tokens."
            yield Problem(name, message, "Use 'compressed_tensors' for longer texts.", "warning")
        if self.tokenizer is None:
            yield Problem(name, "the file has no tokenizer, so it takes no text.", "Pass `tokenizer=`.", "warning")
            return
        try:
            Vocabulary(self.tokenizer)
        except UnsupportedError as error:
            yield Problem(name, error.cause, error.remedy)

    def write_to(self, model: Any, path: Path) -> None:
        config, sizes = model.config, Counter[str]()
        writer, name_in_file = gguf.GGUFWriter(path, architecture.name_of(config)), architecture.tensor_names(config)
        self._config, shares_head = copy.deepcopy(config), _shares_head(model)
        architecture.describe(writer, model)
        if self.tokenizer is None:
            writer.add_tokenizer_model("none")
        else:
            Vocabulary(self.tokenizer).write(writer, len(model.get_input_embeddings().weight), model.generation_config)
        for name, x in tensors_of(model):
            if name == "lm_head.weight" and shares_head:
                continue
            kind, data = _stored(x, may_narrow=x.dim() == 2 and not name.startswith(_POSITIONS))
            data = data[architecture.row_order(config, name, len(data))]
            writer.add_tensor(name_in_file(name), data, raw_dtype=gguf.GGMLQuantizationType[kind])
            sizes[kind] += x.numel() * (x.dim() == 2 and not is_table(model, name.rpartition(".")[0]))
        for name, x in architecture.further_tensors(model):
            writer.add_tensor(name, x.numpy())
        kind = max(sizes, key=sizes.__getitem__)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(kind, f"MOSTLY_{kind}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def verify(self, model: Any, path: Path, calls: Calls | None) -> Verification:
        """llama.cpp runs on its own text. Tokens that the user gives run in transformers, on the file's weights."""
        self.require_equal(model, self._read(path, base.tensor_names(model)))
        if calls is None and self.tokenizer is not None and llama_cpp.is_installed():
            return self._verify_in_llama_cpp(model, path)
        executor = "transformers, on the weights that the gguf package reads back"
        if calls is None:
            executor += (
                f", since {'the file has no tokenizer' if self.tokenizer is None else 'llama.cpp is not installed'}"
            )
        return base.compared(self._as_model(path), model, calls, executor)

    def run(self, model: Any, *inputs: Any, **named: Any) -> Any:
        """transformers' model, on the weights that are read back from the file."""
        return self._as_model(model)(*inputs, **named)

    def _verify_in_llama_cpp(self, model: Any, path: Path) -> Verification:
        length, name = min(_LENGTH, architecture.context_of(model.config)), type(model).__name__
        text = (_TEXT * 4).strip()
        version, tokens, found = llama_cpp.predictions(path, text, length)
        start = leading_tokens(self.tokenizer)
        wanted = start + self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        for at, (a, b) in enumerate(zip(tokens.flatten().tolist(), wanted, strict=False)):
            if a != b:
                cause = f"{version} splits a text differently: after {self.tokenizer.decode(wanted[:at])[-30:]!r}."
                raise VerificationError(cause, REPORT_IT, name)
        tokens[:, : len(start)] = torch.tensor(start, dtype=torch.long)
        own = torch.cat([base.logits_of(model, {"input_ids": row[None]})[:, length // 2 : -1] for row in tokens])
        own = own.log_softmax(-1)
        floor = own.amax(-1, keepdim=True) - llama_cpp.DEPTH / 2
        found, own = found.maximum(floor), own.maximum(floor)
        if not (error := relative_error(found, own)) <= _BOUND:
            cause = f"its logits in {version} differ by {error:.0%} of their spread, and {_BOUND:.0%} is allowed."
            raise VerificationError(cause, REPORT_IT, name)
        inputs = "a text, with equal tokens and equal weights"
        return Verification(False, version, inputs, len(tokens), float((found - own).abs().max()), {}, error)

    def _read(self, path: Path, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Through the gguf package's own reader and dequantizers."""
        tensors, name_in_file = (
            {x.name: x for x in gguf.GGUFReader(path).tensors},
            architecture.tensor_names(self._config),
        )
        for name in names:
            found = tensors.get(name_in_file(name)) or tensors["token_embd.weight"]
            values = np.empty(tuple(reversed(found.shape.tolist())), np.float32)
            rows = np.arange(len(values))[architecture.row_order(self._config, name, len(values))]
            for start in range(0, len(rows), _ROWS):
                part = slice(start, start + _ROWS)
                values[rows[part]] = gguf.dequantize(found.data[part], found.tensor_type)
            yield name, torch.from_numpy(values)

    def _as_model(self, path: Path) -> Any:
        import transformers

        config = copy.deepcopy(self._config)
        config.tie_word_embeddings = False
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for name, values in self._read(path, [name for name, _ in model.named_parameters()]):
            is_transposed = (
                values.dim() == 2 and type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            )
            model.get_parameter(name).data = values.T if is_transposed else values
        return model


def _shares_head(model: Any) -> bool:
    """Tied layers with a quantizer each can drift apart in training."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    values = (values_of(x.quant_weight() if getattr(x, "weight_quant", None) else x.weight) for x in layers)
    return is_tied(model) and torch.equal(*values)


def _stored(x: Tensor | QuantTensor, may_narrow: bool) -> tuple[str, Any]:
    if isinstance(x, QuantTensor):
        kind = formats.format_of(x)
        assert kind is not None
        return kind, formats.packed(x, kind)
    x = x.cpu().float().contiguous()
    return ("F16", x.half().numpy()) if may_narrow and torch.equal(x.half().float(), x) else ("F32", x.numpy())
