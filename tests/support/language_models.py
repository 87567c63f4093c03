"""Tiny language models with random weights, and tokenizers of each kind that are trained on the spot."""

import functools
import json
import random

import tokenizers
import torch
import transformers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
WORDS = "the harbour ferry left until we paid for two rooms where are you going she asked light travels 2021 12"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
SIZE = 384


def text(words=3000):
    rng = random.Random(0)
    return "".join(rng.choice(WORDS.split()) + rng.choice("    .\n") for _ in range(words))


@functools.cache
def tokenizer(family):
    """Mistral's is SentencePiece's kind, and starts each text with a token."""
    is_pieces, trained = family == "mistral", tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    trained.pre_tokenizer = splitters.Metaspace() if is_pieces else splitters.ByteLevel(add_prefix_space=False)
    specials = ["<unk>", "<s>", "</s>", *[f"<0x{byte:02X}>" for byte in range(256)]] if is_pieces else ["<|endoftext|>"]
    alphabet = [] if is_pieces else splitters.ByteLevel.alphabet()
    options = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
    trained.train_from_iterator([text()], tokenizers.trainers.BpeTrainer(vocab_size=SIZE - 5, **options))
    model = json.loads(trained.to_str())["model"]
    parts = {"vocab": model["vocab"], "merges": [*map(tuple, model["merges"])], "chat_template": TEMPLATE}
    if is_pieces:
        return transformers.LlamaTokenizer(**parts, add_bos_token=True)
    return (transformers.Qwen2Tokenizer if family.startswith("qwen") else transformers.GPT2Tokenizer)(**parts)


def language_model(family, **settings):
    """Its weights are large enough for attention, positions, norms and biases to decide the logits."""
    sizes = {"vocab_size": SIZE, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.12, "bos_token_id": 0, "eos_token_id": 0}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "tie_word_embeddings": family == "qwen2"}
    sizes |= {"head_dim": 32} if family == "qwen3" else {}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))
    for x in model.parameters():
        x.data += 0.2 * torch.randn_like(x) * (x.dim() == 1)
    return model.eval()


def tokens(count, length=32):
    return torch.randint(SIZE - 5, (count, length))
