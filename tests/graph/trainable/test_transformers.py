"""Small models from transformers. Those of torchvision and timm, and pretrained ones, are in tests/models."""

import pytest
from models import sqnr
from zoo import assert_traces, distilbert, gpt2, text

import core


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("build", [gpt2, distilbert])
def test_the_trace_holds_at_other_batch_sizes_and_lengths(build, masked):
    assert_traces(build(), text(1 + masked, 7, masked), [text(3, 12, masked), text(1, 5, masked)])


def test_gpt2_is_quantized_with_its_conv1d_layers():
    model, call = gpt2(use_cache=False), text(4, 9)
    result = core.quantize(model, "standard", text(2, 7))
    core.calibrate(result, [call], progress=False)
    assert sum(isinstance(layer, core.nn.QuantLinear) for layer in result.modules()) == 9
    assert result.lm_head.weight is result.transformer.wte.weight
    assert sqnr(result(**call).logits, model(**call).logits) > 20
