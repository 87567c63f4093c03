"""What is written where: pipes, failures, IR versions and weights past ONNX's 2 GB."""

import os
import stat

import onnx
import pytest
import torch
from models import calibrated, cnn, images
from runtime import run_file
from torch import nn

import core
from core.backend.onnx import ONNXBaseManager, external
from core.nn import QuantLinear
from core.quant import Int
from core_plugin_standard import StdONNXManager


@pytest.fixture(scope="module")
def model():
    return calibrated(cnn(), images())


@pytest.fixture
def large(monkeypatch):
    """A model past the limit, which is lowered for it."""
    monkeypatch.setattr(external, "LIMIT", 2000)
    spec = Int(8, power_of_two=True)
    layers = [QuantLinear(64, 64, False, input_quant=spec, weight_quant=spec) for _ in range(2)]
    return calibrated(nn.Sequential(*layers), torch.randn(8, 64))


WRITERS = {
    "export": lambda model, path: core.export(model, "standard", path=path),
    "save_integers": lambda model, path: core.save_integers(model, images()[:1], path),
    "write_report": lambda model, path: core.write_report(model, [images()], path),
}


@pytest.mark.parametrize("verb", WRITERS)
def test_a_pipe_is_written_to_and_stays(verb, model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(core.CoreError, match="cannot be written"):  # nothing reads it yet
        WRITERS[verb](model, pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        WRITERS[verb](model, pipe)
        assert len(reader.read()) > 1000
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@pytest.mark.parametrize("verb", WRITERS)
@pytest.mark.parametrize("name", ["x" * 300, "a\0b", "file/inside", "missing/inside", "."])
def test_every_failure_to_write_is_a_core_error(verb, name, model, tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(core.CoreError):
        WRITERS[verb](model, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize(("opset", "version"), [(18, 8), (19, 9), (21, 10), (23, 11)])
def test_the_ir_version_is_the_lowest_for_the_opset(opset, version, model):
    assert core.export(model, "standard", opset_version=opset).model.ir_version == version


def test_the_default_executor_runs_a_vendors_qdq(model):
    class Vendor(ONNXBaseManager):
        name, handlers, placeholders = "vendor", StdONNXManager.handlers, StdONNXManager.placeholders

    assert torch.equal(core.export(model, Vendor).run(x := images()), model(x))


def test_large_weights_lie_beside_the_file(large, tmp_path):
    artifact = core.export(large, "standard", path=tmp_path / "net.onnx")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes["net.onnx"] < 4096 < sizes.pop("net.onnx.data")
    assert len(sizes) == 1
    onnx.checker.check_model(tmp_path / "net.onnx")
    assert artifact.verification.exact
    assert torch.equal(run_file(tmp_path / "net.onnx", x := torch.randn(5, 64))[0], large(x))


@pytest.mark.parametrize("target", ["finn", "qonnx", "hls4ml", "dpuv1", "dpuv2"])
def test_a_target_without_external_data_refuses_before_any_work(target):
    model, x = nn.Sequential(nn.Linear(30_000, 20_000, device="meta")), torch.zeros(1, 30_000)
    assert "2.4 GB" in core.check(model, target, x).problems[0].message
    for verb in (core.quantize, core.export):
        with pytest.raises(core.UnsupportedError, match=r"2\.4 GB"):
            verb(model, target, x)


def test_a_newer_type_raises_the_ir_version(model):
    def add_int4(file):
        file.graph.initializer.append(onnx.helper.make_tensor("table", onnx.TensorProto.INT4, [2], [1, -2]))

    vendor = type("Vendor", (StdONNXManager,), {"name": "vendor", "model_transforms": (add_int4,)})
    assert core.export(model, vendor).model.ir_version == 10


@pytest.mark.parametrize("function", [lambda x: x.permute(dims=(1, 0)), lambda x: torch.add(x, x.relu(), alpha=0)])
def test_keywords_reach_the_file(function):
    class Net(nn.Sequential):
        def forward(self, x):
            return function(self[0](x))

    model, x = Net(QuantLinear(4, 4)), torch.randn(4, 4)
    torch.testing.assert_close(run_file(core.export(model, "standard", x).model, x)[0], model(x))
