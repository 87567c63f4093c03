"""The `int8` target, in OpenVINO, in onnx's reference evaluator, and against the rules of TensorRT's parser."""

import onnx
import openvino
import pytest
import torch
from float_networks import Mobile, Residual, UNet, settled
from models import calibrated
from onnx.reference import ReferenceEvaluator
from runtime import initializers
from torch import nn

import core
from core.nn import QuantLinear
from core.quant import Int


def decoder():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2))


@pytest.fixture(
    scope="module",
    params=[(Residual, 2, 8), (Mobile, 3, 8), (UNet, 3, 8), (UNet, 3, 4), (decoder, 3, 8)],
    ids=lambda each: f"{each[0].__name__}-{each[2]}",
)
def exported(request):
    network, channels, bits = request.param
    torch.manual_seed(0)
    x = torch.randn(64, channels, 6, 6)
    # With 7-bit weights, OpenVINO does not saturate on a CPU without VNNI either.
    model = calibrated(core.quantize(settled(network()), "int8", x[:1], weight_bits=7, act_bits=bits), x)
    return model, core.export(model, "int8", opset_version=19).model, x


def assert_equal_but_for_ties(found, wanted):
    """Each runtime rounds in its own order, so a few values may take the next code."""
    gap = (torch.from_numpy(found) - wanted).abs() / wanted.abs().max()
    assert (gap > 1e-5).float().mean() < 0.05
    assert gap.max() < 0.1


def test_openvino(exported, tmp_path):
    model, file, x = exported
    onnx.save(file, tmp_path / "net.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "net.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_equal_but_for_ties(compiled(x.numpy())[0], model(x))
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kinds = {each["runtimePrecision"].astype(str) for each in nodes if each["layerType"].astype(str) == "Convolution"}
    assert kinds <= {"i8", "u8"}


def test_the_reference_evaluator(exported):
    model, file, x = exported
    assert_equal_but_for_ties(ReferenceEvaluator(file).run(None, {file.graph.input[0].name: x.numpy()})[0], model(x))


def test_the_rules_of_tensorrts_parser(exported):
    """As QuantDequantLinearHelper and docs/operators.md of onnx-tensorrt 10.1 have them."""
    file = exported[1]
    constants, makers = initializers(file), {name: node for node in file.graph.node for name in node.output}
    assert [(each.domain, each.version <= 20) for each in file.opset_import] == [("", True)]
    for node in file.graph.node:
        assert node.op_type != "Sum"
        if node.op_type == "QuantizeLinear":  # nothing else reads codes, so no Clip does
            assert {each.op_type for each in file.graph.node if node.output[0] in each.input} == {"DequantizeLinear"}
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert (zero_point.dtype.name, zero_point.any(), zero_point.size) == ("int8", False, scale.size)
            assert (scale > 0).all()
            axis = next((each.i for each in node.attribute if each.name == "axis"), None)
            assert scale.size == 1 or constants[node.input[0]].shape[axis] == scale.size
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            assert [makers[name].op_type for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype.name == "float32"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_quant": Int(8, symmetric=False)}, "has a zero point"),
        ({"input_quant": Int(8, signed=False)}, "is uint8"),
        ({"input_quant": Int(8, rounding="floor")}, "nearest even"),
        ({"weight_quant": Int(12)}, "not int8"),
    ],
)
def test_other_formats_are_refused(options, words):
    assert words in core.check(QuantLinear(4, 2, **options), "int8", torch.randn(2, 4)).problems[0].message
