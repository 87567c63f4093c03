import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from float_networks import Mobile, UNet
from models import calibrated
from runtime import run_file
from torch import nn

import core
from core.nn import QuantConv2d
from core.quant import Fixed, Int

SIDES = {"x": {2: "height", 3: "width"}}


@pytest.mark.parametrize(
    ("network", "sizes"),
    [(UNet, [(2, 30), (22, 6)]), (lambda: UNet(fits=True), [(7, 31), (23, 10)]), (Mobile, [(3, 3), (19, 40)])],
    ids=["u-net", "odd sides", "global pool"],
)
def test_images_of_other_sizes_are_exact(network, sizes):
    x = torch.randn(32, 3, 8, 8)
    model = calibrated(core.quantize(network().eval(), "standard", x[:1]), x)
    artifact = core.export(model, "standard", dynamic_axes=SIDES)
    shape = artifact.model.graph.input[0].type.tensor_type.shape
    assert [dim.dim_param or dim.dim_value for dim in shape.dim] == ["batch", 3, "height", "width"]
    assert "other sizes" in str(artifact.verification)
    for size in sizes:
        x = torch.randn(3, 3, *size)
        assert torch.equal(run_file(artifact.model, x)[0], model(x))
        assert core.verify(model, artifact, [x]).exact


@pytest.mark.parametrize("target", ["standard", "int8"])
def test_sentences_of_other_lengths(target):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, max_position_embeddings=40, **sizes)).eval()

    def batch(count, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (count, 1))
        return {"input_ids": torch.randint(9, (count, length)), "attention_mask": mask.long()}

    model = core.quantize(bert, target, batch(2, 6))
    core.calibrate(model, [batch(16, 6), batch(16, 30)], progress=False)
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    file = core.export(model, target, batch(2, 6), dynamic_axes=axes, input_names=list(axes)).model
    for inputs in (batch(1, 2), batch(5, 13), batch(3, 40)):
        assert (run_file(file, *inputs.values())[0] - model(**inputs)[0]).abs().max() < 0.02


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = QuantConv2d(1, 2, 1, input_quant=Int(8, scale=Fixed(1 / 32))), function

    def forward(self, x):
        return self.function(self.conv(x))


X = torch.randn(2, 1, 8, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.view(len(y), 128),
        lambda y: y / math.sqrt(y.shape[2]),
        lambda y: y * 2 if y.shape[2] % 2 else y,
        lambda y: y * 2 if y.shape[2] > 1000 else y,
        lambda y: y * len(y[0, 0]),
        lambda y: y * 2 if y.shape[2] * y.shape[3] > 200_000 else y,
        lambda y: F.avg_pool2d(y, y.shape[2:]),
    ],
    ids=["view", "sqrt", "odd", "large", "len", "area", "window"],
)
def test_the_line_that_fixes_a_size_is_named(function):
    with pytest.raises(
        core.TraceError, match=rf"(`height`|window).*test_dynamic_axes.py, line {function.__code__.co_firstlineno}"
    ):
        core.export(Then(function), "standard", X, dynamic_axes=SIDES)


def test_a_branch_that_makes_the_file_fail_is_a_warning():
    def joined(y):
        up = F.interpolate(F.max_pool2d(y, 2), scale_factor=2)
        return y + (F.pad(up, (0, 0, 0, 1)) if y.shape[2] % 2 else up)

    with pytest.warns(UserWarning, match="does not take every `height`"):
        core.export(Then(joined), "standard", X, dynamic_axes={"x": {2: "height"}})


@pytest.mark.parametrize("branch", [lambda y: y.shape[2] % 2, lambda y: y.shape[2] > 1000])
def test_a_quantized_model_that_would_raise_is_a_warning(branch):
    network = Then(lambda y: y * 2 if branch(y) else y)
    network.conv = nn.Conv2d(1, 2, 1)
    with pytest.warns(UserWarning, match=r"does not check its sizes.*test_dynamic_axes\.py"):
        core.export(calibrated(core.quantize(network, "standard", X), X), "standard", dynamic_axes=SIDES)


@pytest.mark.parametrize(
    "layer", [nn.AvgPool2d(3, 2, ceil_mode=True), core.nn.QuantAdaptiveAvgPool2d(2), nn.Upsample(scale_factor=1.5)]
)
def test_a_layer_that_is_written_for_one_size_is_refused(layer):
    with pytest.raises(core.UnsupportedError, match="one size"):
        core.export(Then(layer), "standard", X, dynamic_axes=SIDES)


@pytest.mark.parametrize(
    ("axes", "words"),
    [({"y": [2]}, "no input"), ({"x": [4]}, "no dimension 4"), ({"x": [1]}, "2 or more"), (["x"], "Pass a dict")],
)
def test_mistakes(axes, words):
    with pytest.raises(core.ConfigError, match=words):
        core.export(Then(torch.relu), "standard", X, dynamic_axes=axes)
