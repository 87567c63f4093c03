"""The `qonnx` target, against qonnx."""

import pytest
import reference
import torch
from dataflow_networks import random_network, rich_in_ties
from models import Parallel, apply, calibrated, cnn, fixed, images, po2
from qonnx_runtime import assert_computes, attributes, nodes
from runtime import initializers, operators
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Fixed, Int, IntBias, Ternary, Trunc
from core_plugin_qonnx import QONNXManager, export_qonnx

HAND_ON = {"return_quant_tensor": True}


def test_the_file_has_the_forms_that_consumers_need(tmp_path):
    x = rich_in_ties(8, 2, 6, 6)
    model = calibrated(cnn(), x)
    artifact = export_qonnx(model, input_t=x, export_path=tmp_path / "a.onnx")
    proto, stored = artifact.model, initializers(artifact.model)
    assert core.targets()["qonnx"] is QONNXManager
    assert artifact.verification.exact
    assert operators(proto) == {"Quant": 6, "Conv": 1, "Relu": 1, "Reshape": 1, "MatMul": 1, "Add": 1}
    assert [dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim] == [1, 2, 6, 6]
    assert {(node.domain, stored[node.input[3]].shape) for node in nodes(proto, "Quant")} == {
        ("qonnx.custom_op.general", ())
    }
    assert proto.opset_import[0].domain == ""  # qonnx folds constants under the first import
    (conv,) = nodes(proto, "Conv")
    bias = next(node for node in nodes(proto, "Quant") if node.output[0] == conv.input[2])
    assert stored[bias.input[1]].shape == stored[bias.input[2]].shape == (1,)
    assert set(attributes(conv)) == {"kernel_shape", "strides", "dilations", "pads", "group"}
    assert_computes(proto, model, x)
    core.export(model, "qonnx", x, tmp_path / "b.onnx", verify=False)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_every_format_is_written_exactly():
    specs = [fixed(scale, 3, rounding=rounding) for rounding in reference.ROUND for scale in (0.25, 0.3)]
    specs += [
        Int(3, symmetric=False, scale=Fixed(0.25, zero_point=3), rounding=rounding) for rounding in reference.ROUND
    ]
    specs += [fixed(0.25, 1, signed=False, rounding="half_up"), fixed(0.25, 3, signed=False, narrow=True)]
    specs += [
        fixed(2**-10, 16),
        Binary(),
        Binary(scale=Fixed(0.3)),
        Ternary(),
        po2(4, per_channel=True, symmetric=False),
    ]
    ties = torch.arange(-30, 30).view(1, 2, 30) / 8
    x = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), 1.2 * ties, 1e9 * ties])
    model = calibrated(Parallel([qnn.QuantIdentity(spec, channels=2) for spec in specs]), ties)
    proto = core.export(model, "qonnx", ties).model
    assert len(nodes(proto, "BipolarQuant")) == 2
    assert_computes(proto, model, x)


@pytest.mark.parametrize("step", [0.25, 0.3])
def test_truncation_is_a_trunc_node_of_version_1(step):
    summed = qnn.QuantConv2d(2, 2, 3, bias=False, weight_quant=po2(3), **HAND_ON)
    branches = [qnn.QuantAvgPool2d(kernel, output_quant=Trunc(3)) for kernel in (2, 3)]
    branches += [
        qnn.QuantAdaptiveAvgPool2d(1, output_quant=Trunc(4)),
        nn.Sequential(summed, qnn.TruncQuantAccumulator(5)),
    ]
    branches += [nn.Sequential(summed, qnn.ClampQuantAccumulator(5))]
    model = nn.Sequential(qnn.QuantIdentity(fixed(step, 4), **HAND_ON), Parallel(branches)).eval()
    proto = core.export(model, "qonnx", images()).model
    assert [len(node.input) for node in nodes(proto, "Trunc")] == [5] * 4
    assert {opset.domain: opset.version for opset in proto.opset_import}["qonnx.custom_op.general"] == 1
    assert "ReduceMean" not in operators(proto)
    assert_computes(proto, model, images())


def test_geometry_and_ordinary_layers():
    weights = {"weight_quant": po2(4, per_channel=True, symmetric=False), "bias_quant": IntBias()}
    branches = [qnn.QuantConv2d(2, 4, 2, padding="same", padding_mode="reflect", groups=2, **weights)]
    branches += [qnn.QuantConv2d(2, 2, 2, 2, 1, 2, weight_quant=Binary(per_channel=True), bias_quant=Int(6))]
    branches += [qnn.QuantLinear(6, 3, **weights), nn.Linear(6, 3, bias=False), nn.Conv2d(2, 2, 1)]
    branches += [
        nn.AvgPool2d(4, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(4),
    ]
    branches += [nn.AvgPool2d(2, divisor_override=3), nn.MaxPool2d(4, ceil_mode=True), nn.MaxPool2d(2, dilation=2)]
    branches += [nn.Sequential(nn.LayerNorm(6), nn.GELU(), apply(lambda x: x[:, 0].softmax(-1)))]
    plain = [nn.Sequential(branch, apply(lambda y: getattr(y, "value", y))) for branch in branches]
    model = nn.Sequential(qnn.QuantIdentity(fixed(0.25, 4), **HAND_ON), Parallel(plain)).eval()
    proto = core.export(model, "qonnx", images()).model
    assert "Gemm" not in operators(proto)
    assert_computes(proto, model, images(3), tolerance=1e-5)


def test_a_layer_called_twice_has_two_weight_nodes():
    layer = qnn.QuantLinear(4, 4, input_quant=fixed(0.25), weight_quant=po2(4), bias=False)
    proto = core.export(nn.Sequential(layer, layer), "qonnx", torch.randn(2, 4)).model
    assert len({node.input[1] for node in nodes(proto, "MatMul")}) == 2


@pytest.mark.parametrize("seed", range(3))
def test_random_networks(seed):
    model, x = random_network(seed)
    assert_computes(core.export(model, "qonnx", x).model, model, x)


def test_what_finn_would_make_of_the_file_is_a_warning():
    def after_sign(layer):
        return nn.Sequential(qnn.QuantIdentity(Binary()), layer)

    cases = {
        "ties up": qnn.QuantIdentity(po2(4)),
        "ignores the rounding mode": qnn.QuantIdentity(Int(4, rounding="floor")),
        "refuses a zero point": qnn.QuantIdentity(Int(4, symmetric=False)),
        "weights with a zero point": qnn.QuantConv2d(2, 2, 1, weight_quant=Int(4, symmetric=False)),
        "signed or narrow": qnn.QuantReLU(Int(4, signed=True)),
        "narrow quantizer": nn.Sequential(nn.ReLU(), qnn.QuantIdentity(Int(4, signed=False, narrow=True))),
        "per channel": qnn.QuantIdentity(Int(4, per_channel=True), channels=2),
        "more than 8 bits": qnn.QuantIdentity(Int(10)),
        "gain near zero": nn.Sequential(nn.BatchNorm2d(2), qnn.QuantIdentity(Binary())),
        "pad these binary": after_sign(qnn.QuantConv2d(2, 2, 3, padding=1)),
        "average pool in software": qnn.QuantAdaptiveAvgPool2d(1, output_quant=Int(4)),
        "average before": nn.Sequential(apply(lambda x: x.mean((2, 3))), qnn.QuantIdentity(Int(4))),
        "Trunc in software": after_sign(qnn.TruncQuantAccumulator(2)),
    }
    cases["Trunc in software"][0].return_quant_tensor = True
    report = core.check(Parallel(cases.values()), "qonnx", images())
    assert report.ok
    assert len(report.problems) == len(cases)
    for index, (words, problem) in enumerate(zip(cases, report.problems, strict=True)):
        assert problem.layer.split(".")[0] == str(index)
        assert words in problem.message
        assert "'finn'" in problem.remedy
