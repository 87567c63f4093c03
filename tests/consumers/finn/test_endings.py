"""What follows the last integer layer stays on the host, and is right."""

import pytest
import torch
import torch.nn.functional as F
from finn_flow import build
from models import Lambda, apply, images
from torch import nn

import core
from core.quant import Int

ENDINGS = {
    "a softmax over an image's channels": nn.Softmax(1),
    "a softmax after a global pool": nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1)),
    "a ReLU, then upsampling": nn.Sequential(nn.ReLU(), nn.Upsample(scale_factor=2)),
    "a ReLU, then a pixel shuffle": nn.Sequential(nn.ReLU(), nn.PixelShuffle(2)),
    "a sigmoid": nn.Sigmoid(),
    "a pixel shuffle, a tanh and a factor": apply(lambda x: F.pixel_shuffle(x, 2).tanh() * 255),
    "a maximum with its values": apply(lambda x: tuple(x.flatten(1).max(1))),
    "labels with an offset": apply(lambda x: x.relu().mean((2, 3)).argmax(1) + 1),
}


def quantized(model, **options):
    model = core.quantize(model.eval(), "finn", images()[:1], weight_bits=4, act_bits=4, **options)
    core.calibrate(model, [images()], progress=False)
    return model.eval()


@pytest.mark.parametrize("name", ENDINGS)
def test_no_float_layer_follows_the_integers(name):
    model, x = quantized(nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), ENDINGS[name])), images()[:2]
    design = build(core.export(model, "finn", verify=False), x)
    assert design.floats == ["Thresholding_rtl"]
    design.assert_gives(model(x), tolerance=1e-4 if "tanh" in name else 1e-6)


def test_a_skip_from_the_input_needs_no_frame_buffer():
    model, x = quantized(Lambda(lambda m, x: x + m.conv(x), conv=nn.Conv2d(2, 2, 1, bias=False))), images()[:2]
    design = build(core.export(model, "finn", verify=False), x)
    assert design.count("Shuffle") == 1  # the output's
    design.assert_gives(model(x))


def test_the_override_that_a_refusal_names_works():
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.PixelShuffle(2)), images()[:2]
    with pytest.raises(core.UnsupportedError, match=r'"0.output_quant": Int\(8\)'):
        core.export(quantized(model), "finn", integer_output=True)
    model = quantized(model, overrides={"0.output_quant": Int(8)})
    assert torch.equal(core.export(model, "finn", integer_output=True).run(x), model(x))
