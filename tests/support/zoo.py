"""Models that others wrote, with random weights, and calls of them at any batch size and length."""

import torch
import transformers
from torch import Tensor

import core
from core.graph.objects import contents


def gpt2(**options):
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options)
    return transformers.GPT2LMHeadModel(config).eval()


def distilbert():
    config = transformers.DistilBertConfig(n_layers=2, dim=16, n_heads=2, hidden_dim=32, vocab_size=50)
    return transformers.DistilBertForSequenceClassification(config).eval()


def text(batch, length, masked=True):
    ids = {"input_ids": torch.randint(1, 50, (batch, length))}
    return (
        ids | {"attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long()}
        if masked
        else ids
    )


def outputs(model, call):
    torch.manual_seed(1)
    result = model(**call) if isinstance(call, dict) else model(call)
    return type(result), [x for x in contents(result) if isinstance(x, Tensor)]


def assert_traces(model, example, calls):
    """In both modes, with equal outputs and equal buffers."""
    traced = core.graph.trace(model, example)
    for training in (False, True):
        for call in calls:
            (kind, found), (expected_kind, expected) = (outputs(each.train(training), call) for each in (traced, model))
            assert kind is expected_kind
            torch.testing.assert_close(found, expected)
    torch.testing.assert_close(traced.state_dict(), model.state_dict())
