"""Whole networks, what their files look like, and what is refused."""

import copy
import os
import re
import subprocess
import sys

import mobile_networks
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from models import Lambda, calibrated, round_trip, sqnr
from tflite_files import TARGETS, deployed, interpreter_for, mismatches, operators, parsed
from torch import nn

import core
from core import nn as qnn
from core.quant import Int, IntBias
from core_plugin_tflite import requirements, write_c_array

each_target = pytest.mark.parametrize("target", TARGETS)
NETWORKS = ("resnet", "mobilenet_v2", "mobilenet_v3", "keyword_spotter")


def quantized(name, target, **options):
    model, shape = getattr(mobile_networks, name)()
    x = torch.randn(32, *shape)
    return calibrated(core.quantize(model, target, x[:1], **options), x), x


@each_target
@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", NETWORKS)
def test_no_code_differs_and_the_file_is_all_integers(target, name, bits):
    model, shape = getattr(mobile_networks, name)()
    result, content = deployed(model, target, torch.randn(16, *shape), weight_bits=bits)
    assert mismatches(result, content, target, 1.5 * torch.randn(32, *shape)) == 0
    kinds = {x.type for x in parsed(content).subgraphs[0].tensors} - {schema.TensorType.INT8, schema.TensorType.INT32}
    assert kinds == ({schema.TensorType.INT4} if bits == 4 else set())
    assert not {"TRANSPOSE", "QUANTIZE", "RELU", "RELU6", "MINIMUM", "MAXIMUM"} & set(operators(content))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", 24))))
def test_random_networks(seed):
    model, shape = mobile_networks.random_network(seed)
    target, bits = TARGETS[seed % 2], (8, 8, 4)[seed % 3]
    result, content = deployed(model, target, torch.randn(16, *shape), weight_bits=bits)
    assert mismatches(result, content, target, 1.5 * torch.randn(64, *shape)) == 0
    assert "TRANSPOSE" not in operators(content)


@each_target
def test_it_conforms(target):
    outcomes = core.testing.check_target(target)
    assert all(why is None for name, why in outcomes.items() if name.startswith("float"))


def test_the_runtimes_differ_and_constrain_switches_between_them():
    model, x = quantized("mobilenet_v2", "tflite")
    artifact = core.export(model, "tflite_micro", verify=False)
    assert any("does not round here as TFLite Micro" in each.message for each in artifact.report.problems)
    assert mismatches(model, artifact.model, "tflite_micro", x)
    with pytest.raises(core.VerificationError, match=r"does not round here(?s:.*)constrain"):
        core.export(model, "tflite_micro")
    core.targets()["tflite_micro"].constrain(model, x[:1])
    assert mismatches(model, artifact.model, "tflite_micro", x) == 0


@each_target
def test_it_trains_optimizes_and_pickles(target):
    original, shape = mobile_networks.mobilenet_v3()
    x = torch.randn(32, *shape)
    model = core.quantize(original, target, x[:1])
    core.ptq.optimize(model, [x], progress=False)
    with core.unquantized(model):
        assert sqnr(model(x), original(x)) > 25
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-3)
    model(x).square().mean().backward()
    assert all(each.weight.grad.any() for each in model.modules() if isinstance(each, qnn.WeightedLayer))
    optimizer.step()
    again = core.quantize(original, target, x[:1])
    again.load_state_dict(model.eval().state_dict())
    artifact = core.export(model, target)
    assert artifact.verification.exact
    assert all(torch.equal(artifact.run(x), each(x)) for each in (model, again, copy.deepcopy(model)))


@each_target
def test_a_pickled_model_keeps_its_kernels(target):
    model, x = quantized("keyword_spotter", target)
    assert torch.equal(core.export(model, target).run(x), round_trip(model)(x))


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 5, 3), nn.Linear(4, 5)

    def forward(self, image, extra):
        features = self.conv(image).relu()
        return {"features": features, "scores": features.mean((2, 3)) + self.fc(extra), "again": features}


def test_the_signature_has_the_models_names_and_channels_last():
    x = torch.randn(8, 3, 6, 7), torch.randn(8, 4)
    model = calibrated(core.quantize(TwoWay().eval(), "tflite", tuple(each[:1] for each in x)), *x)
    artifact = core.export(model, "tflite")
    runner = Interpreter(model_content=artifact.model).get_signature_runner("serving_default")
    details = runner.get_input_details() | runner.get_output_details()
    shapes = {name: each["shape"].tolist() for name, each in details.items()}
    features = [1, 4, 5, 5]
    assert shapes == {"image": [1, 6, 7, 3], "extra": [1, 4], "scores": [1, 5], "features": features, "again": features}
    assert {each["dtype"] for each in details.values()} == {np.int8}
    assert parsed(artifact.model).subgraphs[0].operators[0].builtinOptions.fusedActivationFunction == 1
    torch.testing.assert_close(artifact.run(*x), model(*x), rtol=0, atol=0)


@each_target
def test_float_inputs_and_outputs(target):
    model, x = quantized("resnet", target)
    content = core.export(model, target, float_io=True).model
    found = interpreter_for(content, target)(x[:1].movedim(1, -1).contiguous().numpy())
    assert torch.equal(torch.tensor(found), model(x[:1]))


@each_target
def test_a_model_built_by_hand_exports_with_a_warning_until_it_is_constrained(target):
    act, weights = Int(8, symmetric=False), {"weight_quant": Int(8), "bias_quant": IntBias()}
    model = nn.Sequential(
        qnn.QuantConv2d(2, 8, 3, input_quant=act, **weights),
        qnn.QuantMaxPool2d(2),
        qnn.QuantReLU(Int(4), return_quant_tensor=True),
        qnn.QuantAvgPool2d(2, 1, output_quant=act, return_quant_tensor=True),
        nn.Flatten(),
        qnn.QuantLinear(72, 30, output_quant=act, **weights),
    )
    x = torch.randn(200, 2, 10, 10)
    assert any("constrain" in each.remedy for each in core.check(calibrated(model, x), target, rehearse=False).problems)
    core.targets()[target].constrain(model, x[:1])
    artifact = core.export(model, target)
    assert not artifact.report.problems
    assert mismatches(model, artifact.model, target, x) == 0


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (F.gelu, "no int8 operator for gelu"),
        (lambda x: x @ x, "no int8 operator for matmul"),
        (lambda x: x.flip(2), "no transposition gives"),
        (lambda x: x.repeat(1, 2, 1, 1), "repeats values"),
        (lambda x: F.pad(x, (1, 1), value=1.0), "another value than 0"),
        (lambda x: F.pad(x, (2, 2, 2, 2), "circular"), "mode 'circular'"),
        (lambda x: F.adaptive_avg_pool2d(x, 5), "no operator does"),
        (lambda x: F.max_pool2d(x, 2, dilation=2), "no operator does"),
        (lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"), "scale_factor"),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), "no int8 operator for Upsample"),
        (lambda x: x.flatten(1).softmax(1), "can abort on more than 511"),
    ],
)
def test_refusals_name_the_cause(function, words):
    model = Lambda(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(1, 4, 1))
    with pytest.raises(core.UnsupportedError, match=words):
        core.export(calibrated(core.quantize(model, "tflite_micro", x := torch.randn(2, 1, 12, 12)), x), "tflite_micro")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"act_bits": None}, "takes int8"),
        ({"act_bits": 16}, "up to 8 bits"),
        ({"weight_bits": 12}, "-127 to 127"),
        ({"overrides": {"0.bias_quant": None}}, "IntBias"),
    ],
)
def test_other_formats_are_refused(options, words):
    with pytest.raises(core.UnsupportedError, match=words):
        core.quantize(nn.Sequential(nn.Linear(4, 4)), "tflite", torch.randn(1, 4), **options)


def test_vela_puts_all_of_a_mobilenet_on_the_npu(tmp_path):
    core.export(quantized("mobilenet_v2", "tflite_micro")[0], "tflite_micro", path=tmp_path / "net.tflite")
    command = sys.executable, "-m", "ethosu.vela", tmp_path / "net.tflite", "--output-dir", tmp_path
    assert "CPU operators = 0 " in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_arena_is_enough_and_a_smaller_one_is_refused():
    model, x = quantized("keyword_spotter", "tflite_micro")
    artifact = core.export(model, "tflite_micro")
    needs = requirements(artifact)
    assert 2 * 25 * 5 * 16 < needs.arena_bytes < 20_000
    assert interpreter_for(artifact.model, "tflite_micro", needs.arena_bytes)(np.zeros((1, 49, 10), np.int8)).any()
    with pytest.raises(RuntimeError):
        interpreter_for(artifact.model, "tflite_micro", needs.arena_bytes - 32)
    assert {"AddConv2D", "AddDepthwiseConv2D", "AddFullyConnected", "AddMean", "AddSoftmax"} <= set(needs.operators)
    assert f"needs {needs.arena_bytes} bytes" in str(
        core.check(model, "tflite_micro", x[:1], arena_bytes=2000).problems
    )


def test_the_c_array_compiles_and_holds_the_file(tmp_path):
    artifact = core.export(quantized("resnet", "tflite_micro")[0], "tflite_micro")
    needs = write_c_array(artifact, tmp_path / "firmware", "net")
    methods = "".join(f"int {name}() {{ return ++count, kTfLiteOk; }}" for name in needs.operators)
    (tmp_path / "main.cc").write_text(f"""
        #include <cstdio>
        #include "firmware/net.h"
        enum {{ kTfLiteOk }};
        struct {{ int count; {methods} }} resolver;
        int main() {{
            fwrite(net_data, 1, NET_DATA_SIZE, stdout);
            return !NET_ADD_OPERATORS(resolver) || resolver.count != NET_OPERATOR_COUNT || (size_t)net_data % 16;
        }}""")
    subprocess.run(["g++", "-Werror", "main.cc", "-xc", "firmware/net.c", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], check=True, capture_output=True).stdout == artifact.model
    with pytest.raises(core.ConfigError, match=re.escape("no identifier")):
        write_c_array(artifact, tmp_path, "net; evil()")


class ByMode(nn.Module):
    def __init__(self, has_side_head):
        super().__init__()
        self.body, self.head, self.side = nn.Linear(4, 16), nn.Linear(16, 4), nn.Linear(16, 4)
        self.has_side_head = has_side_head

    def forward(self, x):
        logits = 20 * self.head(y := self.body(x).relu())
        if not self.training:
            return logits.softmax(1)
        return (logits, self.side(y)) if self.has_side_head else logits


@pytest.mark.parametrize("has_side_head", [False, True])
def test_training_may_return_something_else_than_eval_mode(has_side_head):
    original, x = ByMode(has_side_head), torch.randn(64, 4)
    model, content = deployed(original, "tflite", x)
    assert mismatches(model, content, "tflite", x) == 0
    found, wanted = (each.train()(x) for each in (model, original))
    assert sqnr(*((found[0], wanted[0]) if has_side_head else (found, wanted))) > 25


@each_target
def test_a_layer_that_is_called_twice(target):
    model = Lambda(lambda m, x: m.conv(m.conv(x).relu()), conv=nn.Conv2d(4, 4, 3, padding=1))
    x = torch.randn(64, 4, 8, 8)
    assert mismatches(*deployed(model, target, x, weight_bits=4), target, x) == 0
