"""The form of the file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import calibrated, cnn, fixed, images, saturating_network
from runtime import initializers, operators, run_file
from torch import nn

import core
from core.nn import QuantLinear, QuantReLU
from core_plugin_standard import StdONNXManager, export_standard_onnx


def test_the_default_form_after_training_with_no_example(tmp_path):
    model = cnn()
    model(images()).sum().backward()
    core.export(model, target="standard").save(tmp_path / "net.onnx")
    saved = onnx.load(tmp_path / "net.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert {node.domain for node in saved.graph.node} == {""}
    assert operators(saved).items() >= {"Conv": 1, "Gemm": 1, "Clip": 1}.items()
    tensors = initializers(saved)
    assert all(array.size == 1 for array in tensors.values() if array.dtype.kind == "f")
    assert (tensors["conv.weight.codes"].dtype, tensors["conv.bias.codes"].dtype) == (np.int8, np.int32)
    assert np.array_equal(tensors["conv.weight.codes"], model.conv.quant_weight().codes())
    for count in (1, 5):
        x = 3 * images(count)
        assert torch.equal(run_file(tmp_path / "net.onnx", x)[0], model.eval()(x))


def test_the_qoperator_form():
    model = cnn()
    model.extend(
        [
            QuantReLU(fixed(1 / 64)),
            QuantLinear(5, 3, bias=False, weight_quant=fixed(1 / 256), output_quant=fixed(1 / 64)),
        ]
    )
    artifact = export_standard_onnx(calibrated(model, images()), (1, 2, 6, 6), None, form="qoperator")
    found = operators(artifact.model)
    assert (found["QLinearConv"], found["QLinearMatMul"], found["Conv"], found["Gemm"]) == (2, 1, 0, 0)
    assert {node.domain for node in artifact.model.graph.node} == {""}
    x = images(50)
    assert torch.equal(run_file(artifact.model, x)[0], model(x))


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("largest", [64, 127])
def test_full_range_codes_cannot_saturate(largest, signed, form):
    """On x86 without VNNI, uint8 x int8 products are added in pairs in 16 bits. tests/consumers emulates one."""
    model, x = saturating_network(largest, signed)
    artifact = core.export(model, "standard", x, form=form)
    stored = [array for array in initializers(artifact.model).values() if array.size > 8]
    assert [array.dtype for array in stored] == [np.int8 if largest == 64 else np.uint8] * 2
    assert torch.equal(run_file(artifact.model, x)[0], model(x))


def test_two_processes_write_the_same_bytes_with_no_path_in_them(tmp_path, monkeypatch):
    script = """
import sys, torch, core
from models import Lambda, calibrated, cnn, images
torch.manual_seed(0)
model = Lambda(lambda m, x: m.net(x).view(x.shape[0], -1).softmax(1), net=cnn())
core.export(calibrated(model, images()), "standard", path=sys.argv[1])
"""
    support = Path(sys.modules["models"].__file__).parent
    quiet = subprocess.run([sys.executable, "-c", script, tmp_path / "a"], cwd=support, check=True, capture_output=True)
    assert quiet.stdout == quiet.stderr == b""
    monkeypatch.setattr(sys, "argv", ["", tmp_path / "b"])
    exec(script, {})
    content = (tmp_path / "a").read_bytes()
    assert content == (tmp_path / "b").read_bytes()
    assert not any(part in content for part in (b".py", b"site-packages", bytes(support), b"pkg.torch"))


def test_a_misspelt_form_or_option():
    with pytest.raises(core.ConfigError, match="'qdq' or 'qoperator'"):
        core.export(cnn(), "standard", form="qlinear")
    with pytest.raises(core.ConfigError, match="Did you mean `form`"):
        core.export(cnn(), "standard", forms="qdq")


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_placeholders_arithmetic_equals_the_model():
    model = nn.Sequential(*list(cnn())[:3], nn.MaxPool2d(3, 1, 1), *list(cnn())[3:])
    x = images()
    assert torch.equal(StdONNXManager.jit_trace(calibrated(model, x), x)(x), model(x))
