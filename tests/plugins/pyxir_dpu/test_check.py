"""What each generation refuses, and what it leaves to the CPU."""

import pytest
import torch
import torch.nn.functional as F
from dpu_networks import Join, exported, operators
from models import Lambda, Parallel, apply, calibrated, fixed, images, po2
from torch import nn

import core
from core.nn import QuantAvgPool2d, QuantCat, QuantConv2d, QuantEltwiseAdd, QuantIdentity, QuantReLU, QuantSigmoid
from core.quant import Int, IntBias
from core_plugin_dpuv2 import DPUAdaptiveAvgPool2d, DPUAvgPool2d, DPULeakyReLU, DPUv2Manager

ACT = po2(signed=True, rounding="half_up")


def at(position):
    return fixed(2.0**-position, signed=True, rounding="half_up")


def conv(**options):
    return QuantConv2d(2, 2, 1, **{"weight_quant": po2(), "bias_quant": po2(), "output_quant": ACT} | options)


def assert_reports(model, target, x, expected, severity="error"):
    """`expected` has a part of each case's message, or None. The cases are the children of the model's last layer."""
    report = core.check(model, target, x, rehearse=False)
    for index, part in enumerate(expected):
        own = [each for each in report.problems if each.layer.split(".")[1:2] == [str(index)]]
        messages = [each.message for each in own if each.severity == severity]
        assert any(part in message for message in messages) if part else not messages, (index, part, own)


def assert_float_cases(cases, target, x, severity="error"):
    model = nn.Sequential(nn.Conv2d(x.shape[1], x.shape[1], 1), Parallel([case[0] for case in cases])).eval()
    expected = [case[1 if target == "dpuv1" else -1] for case in cases]
    assert_reports(core.quantize(model, target, x, check=False), target, x, expected, severity)


@pytest.mark.parametrize("target", ["dpuv1", "dpuv2"])
def test_the_limits_of_each_generation(target):
    def wide(channels, *options, **keywords):
        return nn.Sequential(nn.AvgPool2d(8), nn.Conv2d(4, channels, 1), nn.Conv2d(channels, 1, *options, **keywords))

    cases = [  # the layer, and what dpuv1 and dpuv2 say
        (nn.Conv2d(4, 4, 15, 8), None),
        (nn.Conv2d(4, 4, 16), "kernel is 16x16", None),
        (nn.Conv2d(4, 4, (1, 17)), "kernel is 1x17"),
        (nn.Conv2d(4, 4, 3, 3), "stride is 3x3", None),
        (nn.Conv2d(4, 4, 3, 9), "stride is 9x9"),
        (nn.Conv2d(4, 4, 3, dilation=3), "dilation is 3x3", None),
        (nn.Conv2d(4, 4, 3, 2, dilation=2), None, "both a dilation and a stride"),
        (nn.Conv2d(4, 4, 3, padding=2), 'neither "same" nor "valid"', None),
        (nn.Conv2d(4, 4, 3, padding=3), "padding"),
        (nn.Conv2d(4, 4, 7, 2, 3), None),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), "reflect padding"),
        (nn.Conv2d(4, 4, 3, groups=4), "4 groups", None),
        (nn.Conv2d(4, 8, 3, groups=4), "4 groups"),
        (nn.Conv2d(4, 4, 3, groups=2), "2 groups"),
        (wide(4096, 1), None),
        (wide(4097, 1), "4097 channels"),
        (wide(3648, 3), None, "is 2052"),
        (wide(2049, 3, dilation=2, padding=2), None, "dilation x input channels is 4098"),
        (nn.MaxPool2d(3, dilation=2), "dilated max pool"),
        (nn.MaxPool2d(3, padding=(1, 0)), "unequal padding"),
        (nn.AvgPool2d(3, padding=1, count_include_pad=False), "whole area"),
        (nn.AvgPool2d(5, ceil_mode=True), "whole area"),
        (nn.AdaptiveAvgPool2d(5), "equal windows"),
        (nn.Sequential(nn.Conv2d(4, 4, 1, groups=4), nn.LeakyReLU(0.1)), "cannot apply a leaky ReLU"),
        (nn.LeakyReLU(0.1), "only to a convolution's sums"),
        (nn.BatchNorm2d(4), "batch norm"),
        (nn.Linear(24, 2), "Gemm takes 2"),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 1)), "1-D"),
        (nn.ZeroPad2d(1), "pads only as part"),
        (nn.GELU(), "no handler for GELU"),
        (apply(lambda x: x / 255), "no subtraction"),
        (apply(lambda x: x + 1), "two activations"),
        (apply(lambda x: torch.cat([x, x], 2)), "along the channels"),
    ]
    assert_float_cases(cases, target, torch.randn(1, 4, 24, 24))


@pytest.mark.parametrize("target", ["dpuv1", "dpuv2"])
def test_what_runs_on_the_cpu_and_what_splits_the_region(target):
    def before_conv(layer):
        return nn.Sequential(layer, nn.Conv2d(2, 2, 1))

    cases = [
        (nn.Sequential(nn.Flatten(), nn.Linear(512, 2)), "CPU, since PyXIR computes a Gemm in float"),
        (nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU6()), "CPU, since PyXIR cannot express a ReLU6"),
        (before_conv(nn.ReLU6()), "splits the DPU region"),
        (before_conv(nn.LeakyReLU()), "slope is 0.01. That splits"),
        (before_conv(nn.Sigmoid()), "splits the DPU region"),
        (before_conv(apply(lambda x: x.transpose(2, 3))), "splits the DPU region"),
        (nn.Flatten(), None),
        (nn.MaxPool2d(8), None),
        (nn.MaxPool2d(9, 1), None, "CPU, since its kernel is 9x9"),
        (nn.MaxPool2d(3), "CPU, since its stride is 3x3", None),
        (nn.AvgPool2d(9, 1), None, "CPU, since its kernel is 9x9"),
        (nn.AvgPool2d((2, 4)), None, "not square"),
        (nn.AdaptiveAvgPool2d(1), "CPU, since its kernel is 16x16"),
        (nn.Sequential(nn.AvgPool2d(2), nn.ReLU()), None, "ReLU only as part"),
        (nn.Sequential(nn.Conv2d(2, 2, 1), nn.LeakyReLU(0.1)), "lists only the ReLU", None),
        (nn.Conv2d(2, 2, 3, 8), None, "ZCU102"),
        (Join(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), False), None),
        (nn.Sequential(nn.Conv2d(2, 2, 1), Join(nn.ReLU(), nn.ReLU(), True)), "several ReLUs read it"),
        (Join(nn.Conv2d(2, 2, 1), nn.Identity(), False), "drops a Concat's positions"),
    ]
    assert_float_cases(cases, target, torch.randn(1, 2, 16, 16), "warning")


def test_two_parts_that_nothing_connects_are_two_regions():
    model = core.quantize(Parallel([nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)]), "dpuv2", images(1))
    (problem,) = core.check(model, "dpuv2").problems
    assert (problem.layer, problem.severity) == ("1", "warning")
    assert "connects it to the call `0`. That splits" in problem.message


def test_formats_and_positions_of_a_model_built_by_hand():
    ones = conv(weight_quant=fixed(2.0**-7), bias_quant=fixed(1.0), output_quant=at(0))
    cases = [
        (conv(), None),
        (conv(bias_quant=IntBias(8)), None),
        (conv(weight_quant=po2(4)), "weight has 4 bits"),
        (conv(weight_quant=Int(8, per_channel=True)), "a scale for each channel and a scale that is no power of two"),
        (conv(weight_quant=None), "weight is not quantized"),
        (conv(bias_quant=None), "bias is not quantized"),
        (conv(bias_quant=IntBias()), "bias has 32 bits"),
        (conv(output_quant=None), "no quantizer follows"),
        (conv(output_quant=po2()), "half_even rounding"),
        (conv(output_quant=po2(symmetric=False, signed=True, rounding="half_up")), "a zero point"),
        (nn.Sequential(conv(output_quant=None), QuantReLU(po2(rounding="half_up"))), "no sign"),
        (conv(weight_quant=fixed(1.0), bias_quant=fixed(1.0), output_quant=at(6)), "shift by -1"),
        (conv(weight_quant=fixed(2.0**-12), output_quant=at(0)), "shift by 17"),
        (conv(weight_quant=fixed(2.0**-7), bias_quant=fixed(2.0**-13)), "weight and bias are 5, 7 and 13"),
        (conv(input_quant=at(4)), "no node that converts"),
        (nn.Sequential(conv(output_quant=at(4)), QuantReLU(at(5))), "no node that converts"),
        (nn.Sequential(conv(output_quant=at(4)), QuantReLU(at(4))), None),
        (nn.Sequential(conv(), DPULeakyReLU()), "before they are rounded"),
        (nn.Sequential(conv(), nn.LeakyReLU(0.1)), "26/256"),
        (Lambda(lambda m, x: m.cat([x, m.conv(x)]), conv=ones, cat=QuantCat()), "positions [5, 0]"),
        (Lambda(lambda m, x: m.q(x + m.conv(x)), conv=ones, q=QuantIdentity(at(2))), "different sums"),
        (Lambda(lambda m, x: m.q(x + m.conv(x)), conv=ones, q=QuantIdentity(at(1))), None),
        (Lambda(lambda m, x: m.add(x, x), add=QuantEltwiseAdd(output_quant=at(-11))), "shifts a sum by up to 15"),
        (QuantAvgPool2d(2, output_quant=ACT), None),
        (QuantAvgPool2d(3, output_quant=ACT), "multiplies by 7/64"),
        (DPUAvgPool2d((2, 3), output_quant=ACT), "the CPU would run it"),
        (QuantSigmoid(ACT), "the caller would get its result unrounded"),
        (nn.Sequential(nn.Tanh(), conv()), "input is not quantized"),
    ]
    model = nn.Sequential(QuantIdentity(at(5), return_quant_tensor=True), Parallel([case for case, _ in cases]))
    assert_reports(model, "dpuv2", images(1), [part for _, part in cases])


def test_sums_that_could_pass_24_bits_get_a_warning():
    layers = [nn.Conv2d(64, 1, kernel, bias=False) for kernel in (2, 4)]
    for layer in layers:
        layer.weight.data.fill_(0.99)
    assert_float_cases([(layers[0], None), (layers[1], "24 bits")], "dpuv2", torch.randn(1, 64, 4, 4), "warning")


def test_quantize_refuses_other_widths():
    with pytest.raises(core.UnsupportedError, match=r"^0: its weight has 4 bits"):
        core.quantize(nn.Sequential(nn.Conv2d(2, 2, 1)), "dpuv2", images(1), weight_bits=4)


def test_constrain_makes_a_model_built_by_hand_legal():
    def forward(m, x):
        y = m.leaky(m.stem(x))
        y = m.relu(m.add(m.a(y), y))
        y = F.max_pool2d(torch.cat([F.relu(m.b(y)), m.c(y).relu()], 1), 2, 1)
        return m.pool(y).view(len(y), -1)

    layers = {"stem": conv(input_quant=ACT, output_quant=None), "a": conv(input_quant=ACT), "b": conv(), "c": conv()}
    others = {"add": QuantEltwiseAdd(), "relu": QuantReLU(ACT), "pool": DPUAdaptiveAvgPool2d(1, output_quant=ACT)}
    model, x = Lambda(forward, leaky=DPULeakyReLU(), **layers, **others), images(16)
    model.b.weight.data *= 16
    problems = core.check(model, "dpuv2", x).problems
    assert [each.layer for each in problems if each.severity == "error"] == ["cat"]
    assert {each.layer for each in problems if "training can move" in each.message} == {"stem", "a", "add", "cat"}
    assert all("constrain(model, example)" in each.remedy for each in problems)
    DPUv2Manager.constrain(model, x)
    assert not model.a.output_quant.calibrated
    artifact = exported(calibrated(model, x), x)
    assert artifact.report.problems == ()
    assert operators(artifact).count("Conv") == 4
