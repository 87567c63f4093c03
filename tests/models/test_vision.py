"""Models from torchvision and timm, with random weights."""

import pytest
import timm
import torch
from models import round_trip, sqnr
from torchvision import models
from zoo import assert_traces

import core

BUILDERS = {
    "resnet": models.resnet18,
    "mobilenet_v2": lambda: models.mobilenet_v2(width_mult=0.35),
    "densenet": lambda: models.DenseNet(8, (2, 3, 2), 16, drop_rate=0.1),
    "squeezenet": models.squeezenet1_1,
    "vit": lambda: models.VisionTransformer(64, 16, 2, 2, 32, 64, dropout=0.1, attention_dropout=0.1),
    "googlenet": lambda: models.googlenet(init_weights=False),
    "timm_resnet": lambda: timm.create_model("resnet10t", drop_rate=0.1, drop_path_rate=0.2),
    "timm_mobilenet_v2": lambda: timm.create_model("mobilenetv2_035", drop_rate=0.1),
    "timm_densenet": lambda: timm.create_model("densenet121", growth_rate=8, block_config=(2, 2, 2)),
    "timm_vit": lambda: timm.create_model("vit_tiny_patch16_224", depth=2, img_size=64, drop_path_rate=0.2),
}


def photographs(count, size=64):
    return torch.randn(count, 3, size, size)


def built(name):
    model = BUILDERS[name]()
    if name == "vit":
        model.heads.head.reset_parameters()  # it starts at zero
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.3, 0.6)
    return model


@pytest.mark.parametrize("name", BUILDERS)
def test_the_trace_equals_the_model(name):
    assert_traces(built(name), photographs(1), [photographs(3), photographs(2, 64 if "vit" in name else 96)])


@pytest.mark.parametrize("name", BUILDERS)
def test_the_quantized_model_is_close_trains_and_exports_with_integer_kernels(name):
    model, x = built(name).eval(), photographs(8)
    result = core.quantize(model, "standard", x[:1])
    core.ptq.optimize(result, [x], progress=False)
    assert sqnr(round_trip(result)(x), model(x)) > 20
    assert core.export(result, "standard").report.problems == ()
    outputs = result.train()(x)
    (outputs if isinstance(outputs, torch.Tensor) else outputs.logits).sum().backward()
    assert next(result.parameters()).grad.any()
