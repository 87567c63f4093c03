"""A tokenizer, in llama.cpp's terms."""

import json
import re
from typing import Any

import gguf

from core import UnsupportedError
from core_plugin_llm.loading import leading_tokens

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _REST = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has the patterns that split a text built in, and a file names one.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    ("|".join((_CONTRACTIONS, _WORDS, r"\p{N}{1,3}", _REST)),): "llama-bpe",
    ("|".join((_CONTRACTIONS, _WORDS, r"\p{N}", _REST)),): "qwen2",
}
_TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"


class Vocabulary:
    """Raises UnsupportedError for a kind that llama.cpp would not split in the same way."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, parts = tokenizer, json.loads(tokenizer.backend_tokenizer.to_str())
        self._model, self._added = parts["model"], {each["id"]: each for each in parts["added_tokens"]}
        steps = _steps(parts["pre_tokenizer"])
        is_bpe, self._has_bytes = self._model["type"] == "BPE", bool(self._model.get("byte_fallback"))
        self._splitter = "tekken" if steps and steps[0].startswith(_TEKKEN) else _SPLITTERS.get(steps)
        if not is_bpe or not (self._has_bytes or self._splitter):
            cause = f"its tokenizer, a {self._model['type']} after {' and '.join(steps) or 'no split'}, is not known."
            remedy = "Pass the tokenizer of a Llama, Mistral, Qwen, SmolLM or GPT-2, or use 'compressed_tensors'."
            raise UnsupportedError(cause, remedy)

    def write(self, writer: Any, size: int, generation: Any) -> None:
        tokenizer, by_id = self._tokenizer, {index: token for token, index in self._tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
        merges = [each.split(" ") if isinstance(each, str) else each for each in self._model["merges"]]
        writer.add_tokenizer_model("llama" if self._has_bytes else "gpt2")
        writer.add_tokenizer_pre("default" if self._has_bytes else self._splitter)
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(index, by_id.get(index)) for index in range(size)])
        if self._has_bytes:  # SentencePiece joins the pair that gives the best score, where BPE takes the first merge
            ranks = {a + b: rank for rank, (a, b) in reversed([*enumerate(merges)])}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("\N{LOWER ONE EIGHTH BLOCK}"))
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        for kind in ("bos", "eos", "unk", "pad"):
            if (index := getattr(tokenizer, f"{kind}_token_id")) is not None:
                getattr(writer, f"add_{kind}_token_id")(index)
        stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        others = [index for index in stops if index not in (None, tokenizer.eos_token_id) and index < size]
        for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(index)
        writer.add_add_bos_token(bool(leading_tokens(tokenizer)))
        if isinstance(template := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _type(self, index: int, token: str | None) -> Any:
        if token is None:
            return gguf.TokenType.UNUSED
        if self._has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return gguf.TokenType.BYTE
        if self._has_bytes and index == self._tokenizer.unk_token_id:
            return gguf.TokenType.UNKNOWN
        if index not in self._added:
            return gguf.TokenType.NORMAL
        return gguf.TokenType.CONTROL if self._added[index]["special"] else gguf.TokenType.USER_DEFINED


def _steps(splitter: Any) -> tuple[str, ...]:
    """Each pattern, or the name of a step that has its own."""
    if splitter is None or (splitter["type"] == "ByteLevel" and not splitter["use_regex"]):
        return ()
    if splitter["type"] == "Sequence":
        return tuple(step for each in splitter["pretokenizers"] for step in _steps(each))
    if splitter["type"] == "ByteLevel" and splitter["add_prefix_space"]:
        return ("ByteLevel with a space in front",)
    return (splitter.get("pattern", {}).get("Regex", splitter["type"]),)
