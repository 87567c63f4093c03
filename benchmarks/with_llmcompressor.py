"""llmcompressor's GPTQ with its defaults, for symmetric 4-bit groups.

It has its own environment, since it pins an older transformers: `with_llmcompressor.py MODEL TOKENS.pt GROUP DIR`.
"""

import sys

import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier


def main(name: str, tokens_path: str, group_size: str, output: str) -> None:
    tokens, model = (
        torch.load(tokens_path),
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    weights = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=int(group_size))
    recipe = GPTQModifier(
        config_groups={"all": QuantizationScheme(targets=["Linear"], weights=weights)}, ignore=["lm_head"]
    )
    data = Dataset.from_dict({"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()})
    oneshot(
        model=model, dataset=data, recipe=recipe, max_seq_length=tokens.shape[1], num_calibration_samples=len(tokens)
    )
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
