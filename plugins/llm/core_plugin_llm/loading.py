"""Loads a model by its name, and cuts a text into samples for it."""

import os
from typing import Any

import torch

from core import ConfigError
from core.backend import Job
from core_plugin_llm.architectures import require_listed

_HELD_OUT = 8  # samples at the end of the text, or a fifth of all
_LEAST_SAMPLES = 3


def job(source: str, text: str, samples: int, length: int) -> Job:
    """All that can be refused is, before the weights are fetched."""
    import transformers

    source = os.path.expanduser(source)
    config = _loaded(transformers.AutoConfig, source)
    require_listed(config.architectures)
    tokenizer, length = _loaded(transformers.AutoTokenizer, source), min(length, config.max_position_embeddings)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)
    start = torch.tensor(leading_tokens(tokenizer), dtype=torch.long)
    rows = [torch.cat([start, row]) for row in tokens.split(max(length - len(start), 1))]
    batches = [{"input_ids": row[None]} for row in rows if len(row) == length]
    if len(batches) < _LEAST_SAMPLES or length < 2:
        cause = f"the text has {len(tokens)} tokens, which make {len(batches)} samples of {length}."
        raise ConfigError(
            cause, f"Pass a text of about {(samples + _HELD_OUT) * max(length, 2)} tokens, or another `--length`."
        )
    held = max(min(_HELD_OUT, len(batches) // 5), 1)
    rest = batches[:-held]
    calibration = [rest[at * len(rest) // count] for count in [min(samples, len(rest))] for at in range(count)]
    model, loaded = _loaded(transformers.AutoModelForCausalLM, source, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(loaded["missing_keys"]):
        raise ConfigError(f"its checkpoint lacks `{missing[0]}`.", "Save or download the whole model again.", source)
    return Job(
        model.to("cuda" if torch.cuda.is_available() else "cpu").eval(),
        calibration,
        batches[-held:],
        {"tokenizer": tokenizer},
    )


def leading_tokens(tokenizer: Any) -> list[int]:
    """The one with which the tokenizer starts every text, if there is one."""
    first = tokenizer("a").input_ids[:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def _loaded(kind: Any, source: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # each reader of a damaged file has its own
        part = {"AutoConfig": "configuration", "AutoTokenizer": "tokenizer"}.get(kind.__name__, "weights")
        remedy = "Pass a name on the hub, or a folder with the model's configuration, weights and tokenizer."
        raise ConfigError(
            f"its {part} cannot be loaded: {' '.join(str(error).split())[:300]}", remedy, source
        ) from error
