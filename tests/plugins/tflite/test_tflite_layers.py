"""Each layer, from `core.quantize`: no code differs in the runtime, and the model stays near the float one."""

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, sqnr
from tflite_files import TARGETS, deployed, mismatches, operators
from torch import nn

pytestmark = [pytest.mark.parametrize("target", TARGETS), pytest.mark.filterwarnings("ignore:.*clip")]
IMAGE, SEQUENCE = (4, 9, 10), (4, 13)
BY_CHANNEL = torch.tensor([1.0, 2.0, 0.5, 1.5, 3.0, 1.0]).view(6, 1, 1)

WEIGHTED = {
    "same": (lambda: nn.Conv2d(4, 24, (3, 5), padding="same"), IMAGE),
    "strided": (lambda: nn.Conv2d(4, 9, 3, 2, 1), IMAGE),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4), IMAGE),
    "depth multiplier": (lambda: nn.Conv2d(4, 8, 3, groups=4, dilation=2), IMAGE),
    "grouped": (lambda: nn.Conv2d(4, 8, 3, groups=2, padding=2, padding_mode="reflect"), IMAGE),
    "1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1, padding_mode="replicate"), SEQUENCE),
    "linear": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(360, 64)), IMAGE),
    "linear with one output and odd rows": (lambda: nn.Linear(13, 1, bias=False), SEQUENCE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 4, 2, 1), IMAGE),
    "transposed and cut": (lambda: nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.ReLU6()), IMAGE),
    "transposed with groups": (lambda: nn.ConvTranspose2d(4, 6, 3, 3, 0, 2, groups=2, dilation=2), IMAGE),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 1, 2), SEQUENCE),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)), IMAGE),
    "decoder": (
        lambda: nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Unflatten(1, (4, 2, 3)), nn.Conv2d(4, 4, 2)),
        (8,),
    ),
}
FUNCTIONS = {
    "gate": lambda x: x * F.hardsigmoid(x.mean((2, 3), keepdim=True)).expand_as(x),
    "cat": lambda x: torch.cat([x, x.relu() * 3, F.hardswish(x)], 1),
    "cat of many": lambda x: torch.cat([x] * 12, 3),
    "silu": F.silu,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(1),
    "mean": lambda x: x.mean((2, 3)),
    "mean of channels": lambda x: x.mean(1, keepdim=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average inside": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 5)) + F.adaptive_max_pool2d(x, (3, 5)),
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max with ceil_mode": lambda x: F.max_pool2d(x, 2, 2, ceil_mode=True),
    "bilinear": lambda x: x + F.interpolate(x[..., ::2], size=x.shape[2:], mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, size=(14, 23)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
    "numbers": lambda x: 1 - x * F.relu6(x + 3) / 6,
    "constants": lambda x: (x - BY_CHANNEL) / BY_CHANNEL,
    "difference": lambda x: x - x.sigmoid(),
    "clamps": lambda x: x + x.clamp(-0.3, 0.4) + F.relu6(x) + x.relu() + x.clamp(max=1),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1, 1, 0)),
    "parts": lambda x: x.chunk(2, 1)[0] * x.split(3, 1)[1],
}
REORDERING = {
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "pixel shuffle": lambda x: F.pixel_shuffle(x[:, :4], 2),
    "flatten": lambda x: x.flatten(1),
    "slice": lambda x: x[:, 1:4, ::2, -1],
}


def exported(model, shape, target, **options):
    x, new = 2 * torch.randn(32, *shape), 2 * torch.randn(24, *shape)
    quantized, content = deployed(model, target, x, **options)
    assert mismatches(quantized, content, target, new) == 0
    return operators(content), sqnr(quantized(x), model(x))


def after_a_convolution(function):
    return Lambda(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(4, 6, 1))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", WEIGHTED)
def test_layers_with_weights(target, name, bits):
    build, shape = WEIGHTED[name]
    names, decibels = exported(nn.Sequential(build()), shape, target, weight_bits=bits)
    assert "TRANSPOSE" not in names
    assert decibels > (30 if bits == 8 else 17)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(target, name):
    names, decibels = exported(after_a_convolution(FUNCTIONS[name]), IMAGE, target)
    assert "TRANSPOSE" not in names
    assert decibels > 25


@pytest.mark.parametrize("name", REORDERING)
def test_another_order_than_channels_last_takes_one_transposition(target, name):
    names, decibels = exported(after_a_convolution(REORDERING[name]), IMAGE, target)
    assert names.count("TRANSPOSE") == 1
    assert decibels > 30


def test_narrow_activations_are_clamped(target):
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Hardswish(), nn.AvgPool2d(2))
    assert "MINIMUM" in exported(model, IMAGE, target, act_bits=5)[0]
