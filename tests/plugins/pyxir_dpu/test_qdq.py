"""The Q/DQ form, in the simulator and in ONNX Runtime. tests/consumers/quark holds it against amd-quark's files."""

import copy
import os

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from dpu_networks import attributes, every_layer, random_network, ready
from dpu_qdq import rounding_half_up, run_as_written
from models import Lambda, Parallel, apply, calibrated, fixed, images, po2
from onnx import numpy_helper
from runtime import initializers, run_file
from torch import nn

import core
from core.nn import QuantConv2d, QuantHardTanh, QuantIdentity, QuantLinear, QuantReLU, QuantSigmoid
from core_plugin_dpuv2 import DPUAvgPool2d, DPUv2Manager, DPUv2QuantConv2dHandler, export_dpuv2_onnx, simulate


def at(position):
    return fixed(2.0**-position, signed=True, rounding="half_up")


def conv(weight=7, bias=7, **options):
    return QuantConv2d(2, 2, 1, weight_quant=fixed(2.0**-weight), bias_quant=fixed(2.0**-bias), **options)


def assert_standard(file):
    onnx.checker.check_model(file, full_check=True)
    assert [(each.domain, each.version) for each in file.opset_import] == [("", 17)]
    assert file.ir_version == 8
    stored = initializers(file)
    for node in file.graph.node:
        assert not node.domain
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (stored[name] for name in node.input[1:])
            assert (scale.shape, np.frexp(scale)[0], zero_point.dtype, zero_point) == ((), 0.5, "int8", 0)


def exported(model, x, tolerance=0.0, **options):
    """The simulator gives the model's outputs, and so does ONNX Runtime once it rounds as the DPU does."""
    artifact = core.export(model, "dpuv2", x[:1], form="qdq", **options)
    assert_standard(artifact.model)
    assert artifact.verification.exact or tolerance
    with torch.no_grad():
        expected = model(x)
    torch.testing.assert_close(artifact.run(x), expected, rtol=0, atol=tolerance)
    expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
    torch.testing.assert_close(run_as_written(rounding_half_up(artifact.model), x), expected, rtol=0, atol=tolerance)
    assert [y.shape for y in run_file(artifact.model, x[:1])] == [y[:1].shape for y in expected]
    return artifact


def outline(file):
    """The operators in order, with a bar for each pair, and without the weights' nodes."""
    types = [node.op_type for node in file.graph.node if node.op_type != "DequantizeLinear"]
    return " ".join("|" if each == "QuantizeLinear" else each for each in types)


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    x = torch.randn(16, 3, 12, 12)
    model = ready(every_layer(), x)
    return model, x, exported(model, x)


def test_each_layer_is_one_group_between_pairs(whole):
    _, x, artifact = whole
    assert sorted(outline(artifact.model).strip("| ").split(" | ")) == [
        *("Add Relu", "AveragePool Mul", "AveragePool Mul", "Concat", "Conv", "Conv", "Conv Clip", "Conv Clip"),
        *("Conv LeakyRelu", "Conv Relu", "Flatten", "Gemm", "Gemm Relu", "GlobalAveragePool Mul", "MaxPool"),
        *("Reshape", "Transpose"),
    ]
    nodes, stored, values = artifact.model.graph.node, initializers(artifact.model), simulate(artifact.model, x)
    assert sorted(stored[node.input[1]] for node in nodes if node.op_type == "Mul") == [63 / 64, 63 / 64, 1]
    assert [attributes(node)["alpha"] for node in nodes if node.op_type == "LeakyRelu"] == [26 / 256]
    assert {array.dtype.name for array in stored.values() if array.size > 3} == {"int8"}
    assert all(values[nodes[i + 2].output[0]].max() == 6 for i, node in enumerate(nodes) if node.op_type == "Clip")
    assert all("amd-quark gives a pool" in each.message for each in artifact.report.problems)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", "1"))))
def test_random_networks(seed):
    model, x = random_network(100 + seed, "dpuv2")
    exported(ready(model, x), x[:8])


def test_onnx_rounds_only_the_ties_otherwise():
    model, x = QuantIdentity(at(0)).eval(), torch.arange(-12, 12).view(-1, 1) / 4
    (found,) = run_as_written(exported(model, x).model, x)
    assert torch.equal(found, x.round())
    assert x[found != model(x)].tolist() == [-1.5, 0.5, 2.5]


def test_what_only_pyxir_refuses_or_warns_of_is_written():
    cases = [nn.Conv2d(2, 2, 3, 2, dilation=2), nn.Conv2d(2, 2, 3, 8), nn.MaxPool2d(3, padding=(1, 0))]
    cases += [nn.MaxPool2d(3, 2, ceil_mode=True), nn.Upsample(scale_factor=(2, 3)), nn.Conv2d(2, 2, 2, padding=(1, 0))]
    cases += [Lambda(lambda m, x: torch.cat([m.conv(x), x], 1), conv=nn.Conv2d(2, 2, 1))]
    cases += [nn.Sequential(nn.Flatten(), nn.Linear(200, 3)), nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU6())]
    cases += [nn.Sequential(apply(lambda x: F.interpolate(x.transpose(2, 3), scale_factor=2)), nn.Conv2d(2, 2, 1))]
    x = torch.randn(8, 2, 10, 10)
    model = ready(nn.Sequential(nn.Conv2d(2, 2, 1), Parallel(cases)), x, check=False)
    refusals = [each for each in core.check(model, "dpuv2", rehearse=False).problems if each.severity == "error"]
    assert any('form="qdq"' in each.remedy for each in refusals)
    assert exported(model, x).report.problems == ()


def test_layers_that_the_dpu_lacks_stay_float_between_pairs():
    cases = {
        "| Sigmoid |": QuantSigmoid(at(7)),
        "| Conv | Clip |": nn.Sequential(conv(), QuantHardTanh(at(4), min_val=-0.3, max_val=1.1)),
        "| Conv | Clip | ": nn.Sequential(conv(), QuantHardTanh(at(3), min_val=0, max_val=6)),
        "| AveragePool |": nn.Sequential(nn.AvgPool2d((2, 4), padding=(1, 0)), QuantIdentity(at(5))),
        "| Tanh | Relu |": nn.Sequential(nn.Tanh(), QuantReLU(at(6))),
        "| Flatten | Gemm": nn.Sequential(nn.Flatten(), QuantLinear(72, 2, bias=False, weight_quant=fixed(2.0**-9))),
    }
    x = 8 * images()
    for expected, layer in cases.items():
        artifact = exported(nn.Sequential(QuantIdentity(at(3)), layer).eval(), x)
        assert outline(artifact.model) == expected.strip()
        said = [each.message for each in artifact.report.problems]
        assert any("runs on the CPU" in message for message in said)
        assert not any("PyXIR" in message for message in said)


def test_a_relu_shares_its_layers_pair_only_if_nothing_else_reads_the_layer():
    def forward(m, x):
        y = m.shared(x)
        return m.alone(x).relu(), y.relu(), y, m.pool(x).relu().softmax(1)

    parts = {"shared": conv(output_quant=at(5)), "alone": conv(output_quant=at(5))}
    model = nn.Sequential(QuantIdentity(at(5)), Lambda(forward, pool=DPUAvgPool2d(3, output_quant=at(5)), **parts))
    groups = outline(exported(model.eval(), images(), tolerance=1e-6).model).strip("| ").split(" | ")
    assert sorted(groups) == ["AveragePool Mul Relu", "Conv", "Conv Relu", "Relu", "Softmax"]


def test_the_dpus_own_limits_still_hold():
    cases = [nn.Conv2d(2, 2, 17, padding=8), nn.MaxPool2d(2, dilation=2), nn.Linear(6, 2), nn.Conv2d(2, 4, 1, groups=2)]
    cases += [
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(scale_factor=0.5),
    ]
    cases += [nn.Sequential(nn.Flatten(2), nn.MaxPool1d(2))]
    model = ready(nn.Sequential(nn.Conv2d(2, 2, 1), Parallel(cases)), images(), check=False)
    problems = core.check(model, "dpuv2", form="qdq").problems
    assert {each.layer.split(".")[1] for each in problems if each.severity == "error"} == set("01234567")
    assert not any("PyXIR" in each.message for each in problems)


def test_positions_that_quark_would_move_get_a_warning_whose_remedy_works():
    def problems(pool, weight, total):
        parts = {"conv": conv(weight, -4, output_quant=at(-1)), "pool": DPUAvgPool2d(2, output_quant=at(pool))}
        body = Lambda(lambda m, x: (m.pool(x), m.conv(x), m.q(x + x)), q=QuantIdentity(at(total)), **parts)
        model = nn.Sequential(QuantIdentity(at(4)), body)
        DPUv2Manager.constrain(model, images(1))
        report = core.check(model, "dpuv2", images(1), form="qdq", rehearse=False)
        assert report.ok
        return {each.layer: each.remedy.split("`scale=")[1].split("`")[0] for each in report.problems}

    assert problems(5, 8, 12) == {"1.pool": "Fixed(2**-4)", "1.conv": "Fixed(2**-7)", "1.add": "Fixed(2**-11)"}
    assert problems(4, 7, 11) == {}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("dpuv1", {"form": "qdq"}, "no Q/DQ form.*export for 'dpuv2'"),
        ("dpuv1", {"form": "QDQ"}, "cannot be 'QDQ'.*Leave it out"),
        ("dpuv2", {"form": None}, 'cannot be None.*"pyxir" or "qdq"'),
        ("dpuv2", {"form": "qdq", "weights": "codes"}, "Leave out `weights`"),
        ("dpuv2", {"form": "qdq", "opset_version": 18}, "opset 17, not 18"),
    ],
)
def test_wrong_options(target, options, message):
    for verb in (core.export, core.check):
        with pytest.raises(core.ConfigError, match=f"(?s){message}"):
            verb(QuantIdentity(at(4)), target, images(1), **options)


def test_other_options_and_the_default_form(tmp_path):
    spec = po2(signed=True, rounding="half_up")
    model, x = calibrated(conv(input_quant=spec, output_quant=spec), images()), images()
    options = {"opset_version": 17, "keep_initializers_as_inputs": True, "input_names": ["a"], "output_names": ["b"]}
    file = export_dpuv2_onnx(model, (1, 2, 6, 6), tmp_path / "net.onnx", form="qdq", **options).model
    assert_standard(file)
    assert [value.name for value in file.graph.input] == ["a", *initializers(file)]
    assert np.array_equal(simulate(tmp_path / "net.onnx", x)["b"], model(x).detach())
    assert core.export(model, "dpuv2", x[:1], form="pyxir").model == core.export(model, "dpuv2", x[:1]).model


def test_a_subclass_that_pads_by_itself_gets_a_pad_node(monkeypatch):
    def padding_first(self, x):
        x = self.padded(x, self.pads, self.input)
        return self.placeholder(x, self.weight, self.bias, **self.geometry, auto_pad="VALID", **self.quant)

    monkeypatch.setattr(DPUv2QuantConv2dHandler, "symbolic_execution", padding_first)
    layer = QuantConv2d(
        2, 2, 3, padding=1, bias=False, input_quant=at(5), weight_quant=fixed(2.0**-8), output_quant=at(5)
    )
    assert outline(exported(layer.eval(), images()).model) == "| Pad | Conv |"


def stored_as(file, name, change):
    (tensor,) = [each for each in file.graph.initializer if each.name == name]
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), name))


@pytest.mark.parametrize(
    ("op_type", "index", "change", "message"),
    [
        ("Mul", 1, lambda x: x * np.float32(1.01), "is multiplied by"),
        ("QuantizeLinear", 1, lambda x: x * np.float32(3), "power of two"),
        ("QuantizeLinear", 1, lambda x: x * np.float32(2**20), "shift_"),
        ("QuantizeLinear", 2, lambda x: x + np.int8(1), "zero point 0"),
        ("Clip", 2, lambda x: x - np.float32(1), "not rounded"),
    ],
)
def test_the_simulator_refuses_what_the_dpu_cannot_do(whole, op_type, index, change, message):
    file = copy.deepcopy(whole[2].model)
    stored_as(file, next(node for node in file.graph.node if node.op_type == op_type).input[index], change)
    with pytest.raises(core.UnsupportedError, match=message):
        simulate(file, whole[1][:1])
