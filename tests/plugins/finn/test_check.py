"""What FINN would refuse, leave in software or compute wrongly is reported before training."""

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, Parallel, apply, calibrated, cnn, fixed, images, po2
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Int, IntBias


def conv(**options):
    return qnn.QuantConv2d(2, 2, 3, **options)


def joined(function, **modules):
    return Lambda(lambda m, x: function(m.a(x), m.b(x)), **{"a": qnn.QuantReLU(), "b": qnn.QuantTanh(), **modules})


# The layers after an input quantizer, the layer to be named, and words from the message and from the remedy.
REFUSED = [
    ([qnn.QuantIdentity(Binary()), conv(padding=1)], "2", "pads binary", "Ternary"),
    ([qnn.QuantIdentity(Binary()), nn.MaxPool2d(2), conv(padding="same")], "3", "pads binary", "padding=0"),
    ([conv(), qnn.QuantReLU(Int(10)), conv()], "2", "10 bits", "8 bits or fewer"),
    ([qnn.QuantIdentity(Int(4, per_channel=True), channels=2), conv()], "2", "each channel", "per_channel=False"),
    ([conv(bias=False), nn.BatchNorm2d(2), conv()], "3", "not quantized after `2`", "input_quant"),
    ([conv(), nn.ReLU(), conv()], "3", "not quantized", "input_quant"),
    ([conv(weight_quant=None)], "1", "weights are not quantized", "weight_quant"),
    ([nn.Conv2d(2, 2, 1), qnn.QuantReLU(), conv()], "1", "weights are not quantized", "QuantConv2d"),
    ([conv(padding=1, padding_mode="reflect")], "1", "reflect", "zeros"),
    ([qnn.QuantLinear(6, 2)], "1", "4 dimensions", "Flatten"),
    ([qnn.QuantActivation(nn.GELU(), Int(2))], "1", "falls and rises", "signed=False"),
    ([nn.SiLU(), qnn.QuantIdentity()], "1", "falls and rises", "monotone"),
    ([qnn.QuantActivation(nn.Softmax(1))], "1", "each element alone", "one number"),
    ([nn.BatchNorm2d(2, track_running_stats=False), qnn.QuantReLU()], "1", "each batch", "track_running_stats"),
    ([apply(lambda x: x + torch.ones(6, 6)), qnn.QuantReLU()], "1.add", "within a channel", "each channel"),
    ([conv(), nn.ELU()], "2", "not followed by a quantizer", "quantized activation"),
    ([nn.Softmax(1), qnn.QuantReLU()], "1", "softmax", "the end"),
    ([nn.LayerNorm(6), qnn.QuantReLU()], "1", "statistics from each input", "batch norm"),
    ([nn.Unfold(2), qnn.QuantReLU()], "1", "no handler", "supports"),
    ([nn.Upsample(scale_factor=2, mode="bilinear")], "1", "repeating each pixel", "nearest"),
    ([nn.Upsample(scale_factor=1.5)], "1", "whole number of times", "scale_factor"),
    ([nn.ReflectionPad2d(1)], "1", "only with zeros", "Pad with zeros"),
    ([nn.ZeroPad2d((1, -1, 0, 0))], "1", "only around", "To crop"),
    ([nn.PixelUnshuffle(2)], "1", "into channels", "kernel size"),
    ([apply(lambda x: x.permute(0, 2, 3, 1))], "1.permute", "changes that order", "dimension 1"),
    ([apply(lambda x: x[:, :1])], "1.getitem", "a part of one", "layer of its own"),
    ([apply(lambda x: x.max(1).values), qnn.QuantReLU()], "1.max", "only at its end", "max pool"),
    ([nn.MaxPool2d(3, padding=1)], "1", "pads with zeros", "QuantReLU"),
    ([nn.MaxPool2d(4, ceil_mode=True)], "1", "pads with zeros", "ceil_mode"),
    ([nn.MaxPool2d(2, dilation=2)], "1", "dilation", "dilation=1"),
    ([nn.MaxPool2d(2, 3)], "1", "stride", "no larger"),
    ([nn.MaxPool2d(2, return_indices=True)], "1", "several tensors", "only its values"),
    ([nn.AvgPool2d(3, padding=1, count_include_pad=False)], "1", "divisors", "count_include_pad=True"),
    ([nn.AdaptiveAvgPool2d(4)], "1", "differ in size", "divides"),
    ([apply(lambda x: x.mean(1))], "1.mean", "within a channel", "spatial"),
    ([joined(torch.add)], "1.add", "no multiples", "QuantEltwiseAdd"),
    ([joined(torch.add, a=nn.Sequential(conv(padding=1), nn.BatchNorm2d(2)))], "1.add", "not quantized", "input_quant"),
    ([joined(torch.add, a=nn.AdaptiveMaxPool2d(1), b=nn.Identity())], "1.add", "one shape", "+"),
    ([joined(torch.mul)], "1.mul", "both of its operands", "adding"),
    ([joined(lambda a, b: torch.cat([a, b], 2))], "1.cat", "channels", "dim=1"),
    ([joined(lambda a, b: torch.cat([a, b], 1)), qnn.QuantConv2d(4, 2, 1)], "2", "each channel", "QuantCat"),
    ([apply(lambda x: x + x), qnn.QuantReLU(Int(2))], "1.add", "twice", "Multiply"),
    ([Lambda(lambda m, x: x + m.shift, shift=nn.Parameter(torch.zeros(1))), conv()], "2", "after `1.add`", "before it"),
    ([qnn.QuantReLU(), nn.BatchNorm2d(2), nn.MaxPool2d(3, padding=1)], "3", "pads with zeros", "right before"),
    ([conv(weight_quant=Int(20))], "1", "2^24", "fewer bits"),
    ([conv(), apply(lambda x: x.view(len(x), 4, 8)), qnn.QuantReLU()], "2.view", "mixes channels", "before it"),
]


@pytest.mark.parametrize(("layers", "name", "cause", "remedy"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_layer_and_the_remedy(layers, name, cause, remedy):
    report = core.check(nn.Sequential(qnn.QuantIdentity(), *layers), "finn", images())
    (problem,) = [problem for problem in report.problems if problem.severity == "error"]
    assert problem.layer == name
    assert cause in problem.message
    assert remedy in problem.remedy


def test_every_problem_is_listed_and_export_raises_the_first():
    model = nn.Sequential(conv(), qnn.QuantReLU(Int(9)), apply(lambda x: F.avg_pool2d(x, 1)), conv(weight_quant=None))
    model.extend([qnn.QuantIdentity(Binary()), conv(padding=1)])
    assert [problem.layer for problem in core.check(model, "finn", images()).problems] == ["0", "1", "3", "5"]
    with pytest.raises(core.UnsupportedError, match="its input is not quantized"):
        core.export(calibrated(model, images()), "finn")


@pytest.mark.parametrize("after", [conv(), qnn.ClampQuantAccumulator(12)])
def test_what_training_would_break_is_refused_before_it(after):
    """With a bias of zero and tiny weights, these sums happen to be plain integers of few bits."""
    first = conv(weight_quant=fixed(1.0), bias_quant=IntBias(), input_quant=po2(), return_quant_tensor=True)
    nn.init.zeros_(first.bias)
    assert [problem.layer for problem in core.check(nn.Sequential(first, after), "finn", images()).problems] == ["1"]


@pytest.mark.parametrize(
    ("model", "x", "words"),
    [
        (nn.Sequential(apply(lambda x: x.float() / 255), qnn.QuantIdentity()), images().byte(), "not float32"),
        (
            Parallel([nn.Sequential(nn.Flatten(), qnn.QuantReLU(Int(2))), qnn.QuantReLU()]),
            images(),
            "other layers read",
        ),
        (nn.Sequential(apply(lambda x: x.view(8, 72)), qnn.QuantIdentity(fixed(1.0))), images(), "one sample"),
    ],
)
def test_inputs_that_finn_cannot_stream(model, x, words):
    report = core.check(model, "finn", x)
    assert not report.ok
    assert words in report.problems[0].message


def test_what_costs_more_than_expected_is_a_warning():
    layers = [qnn.QuantIdentity(Binary()), qnn.QuantConv2d(2, 4, 1, groups=2, weight_quant=po2(2)), nn.ReLU()]
    report = core.check(nn.Sequential(*layers), "finn", images())
    assert report.ok
    assert [problem.layer for problem in report.problems] == ["1", "1", "2"]


@pytest.mark.parametrize("before", [nn.Identity(), apply(lambda x: 2 * x)])
def test_integer_input_needs_one_quantizer_for_each_input(before):
    model = nn.Sequential(before, Parallel([qnn.QuantIdentity(fixed(0.5)), qnn.QuantIdentity(fixed(0.25))]))
    report = core.check(model, "finn", images(), integer_input=True)
    assert not report.ok
    assert "Quantize the input once" in report.problems[0].remedy


@pytest.mark.parametrize("options", [{"integer_input": "yes"}, {"integer_inputs": True}, {"dynamic_batch": True}])
def test_bad_options_raise(options):
    with pytest.raises(core.ConfigError, match=r"integer_input|one sample"):
        core.check(cnn(), "finn", torch.zeros(1, 2, 6, 6), **options)


def test_the_remedy_for_alpha_works():
    class Net(nn.Module):
        def __init__(self, add):
            super().__init__()
            self.a, self.b, self.c, self.add = nn.Conv2d(2, 4, 1), nn.Conv2d(2, 4, 1), nn.Conv2d(4, 2, 1), add

        def forward(self, x):
            return self.c(self.add(self.a(x).relu(), self.b(x).relu()))

    x = torch.randn(1, 2, 4, 4)
    with pytest.raises(core.UnsupportedError, match=r"(?s)`alpha=3`.*`a \+ b \* 3`"):
        core.quantize(Net(lambda a, b: torch.add(a, b, alpha=3)), "finn", x)
    assert core.check(core.quantize(Net(lambda a, b: a + b * 3), "finn", x), "finn").ok
