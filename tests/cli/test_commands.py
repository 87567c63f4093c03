import json
import sys

import onnx
import pytest
import torch
from models import calibrated, cnn, images
from runtime import run_file
from safetensors.torch import save_file

from core.cli import main

FACTORIES = """
from torch import nn
from models import cnn

def build():
    print("building")
    return cnn()

def wide():
    return cnn(8)

def smooth():
    return nn.Sequential(cnn(), nn.LayerNorm(5))

def broken():
    return 1 / 0
"""
SHAPE = "--input-shape 1,2,6,6"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(FACTORIES)
    model = calibrated(cnn(), images())
    torch.save(model.state_dict(), "net.pt")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": x for key, x in model.state_dict().items()}}, "ddp.pt")
    save_file(model.state_dict(), "net.safetensors")
    torch.save(model, "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "net.pt").read_bytes()[:500])
    yield model
    sys.modules.pop("my_nets", None)


def answer(capsys, line):
    code = main([*line.split(), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_targets(capsys):
    assert {"standard", "dpuv2"} <= set(answer(capsys, "targets")[1]["targets"])
    assert main(["targets"]) == 0
    assert "DPUCZDX8G" in capsys.readouterr().out


def test_export_writes_the_checkpoints_model(model, capsys):
    code, found = answer(
        capsys, f"export my_nets:build ddp.pt -t standard -o net.onnx {SHAPE} --option opset_version=19"
    )
    assert (code, found["ok"], found["verification"]["exact"]) == (0, True, True)
    file, x = onnx.load("net.onnx"), images()
    assert file.opset_import[0].version == 19
    assert torch.equal(run_file(file, x)[0], model(x))


def test_check_lists_what_the_target_refuses(model, capsys):
    code, found = answer(capsys, f"check my_nets:smooth -t hls4ml {SHAPE}")
    assert (code, found["ok"], found["problems"][0]["layer"]) == (1, False, "1")
    assert main(f"check my_nets:build net.safetensors -t standard {SHAPE}".split()) == 0
    assert capsys.readouterr().out.startswith("Target 'standard': 0 errors")


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("my_nets.build net.pt", 2, "names no factory"),
        ("my_net:build net.pt", 2, "No module named 'my_net'"),
        ("my_nets:built net.pt", 2, "has no attribute 'built'"),
        ("my_nets:broken net.pt", 2, "division by zero (my_nets.py:16)"),
        ("builtins:dict net.pt", 2, "it gave a dict"),
        ("my_nets:build missing.pt", 2, "no such file"),
        ("my_nets:build cut.pt", 2, "cut short"),
        ("my_nets:build whole.pt", 2, "Save `model.state_dict()`"),
        ("my_nets:smooth net.pt", 2, "a part of the model: `0`"),
        ("my_nets:wide net.pt", 2, "saved with bits=4"),
        ("my_nets:build net.pt", 2, "Pass `--input-shape`"),
        ("my_nets:build net.pt --input-shape 1,5", 2, "Pass `--input-shape`"),
        (f"my_nets:build {SHAPE}", 2, "Name the checkpoint"),
        ("my_nets:build net.pt --input-shape 1,two", 2, "is no shape"),
        ("my_nets:build net.pt -t standart", 2, "Did you mean 'standard'"),
        (f"my_nets:build net.pt {SHAPE} --option opset=19", 2, "no option `opset`"),
        (f"my_nets:build net.pt {SHAPE} -o net.pt", 2, "would replace the checkpoint"),
        (f"my_nets:build net.pt {SHAPE} -o missing/net.onnx", 2, "does not exist"),
        (f"my_nets:build net.pt {SHAPE} -t dpuv2", 1, "4 bits"),
    ],
)
def test_a_mistake_gets_a_message_and_no_file(model, capsys, tmp_path, line, code, words):
    assert main(f"export -t standard -o net.onnx {line}".split()) == code
    out, err = capsys.readouterr()
    assert (out, words in err) == ("", True)
    assert not (tmp_path / "net.onnx").exists()
    assert answer(capsys, f"export -t standard -o net.onnx {line}")[1]["error"]["remedy"]


@pytest.mark.parametrize(
    "line",
    [
        "export my_nets:build net.pt -t STANDARD --input-shape 1x2x6x6 -o net.onnx",
        "export my_nets.py:build --input-shape 1 2 6 6 net.pt -t Standard -o net.onnx",
        "-t standard --input-shape (1, 2, 6, 6) export net.pt ./my_nets.py:build -o net.onnx",
        "export -o net.onnx my_nets:build --input_shape=[-1,2,6,6] --target=standard net.pt",
        "export my_nets:build net.pt -t standard --input-shape N,2,6,6 -o net.onnx",
    ],
)
def test_arguments_as_people_type_them(model, capsys, line):
    assert answer(capsys, line)[0] == 0
    assert torch.equal(run_file("net.onnx", x := images())[0], model(x))


def test_a_checkpoint_with_two_models_needs_a_prefix(model, capsys):
    torch.save({"first": cnn().state_dict(), "best": model.state_dict()}, "two.pt")
    line = f"export my_nets:build two.pt -t standard {SHAPE} -o net.onnx"
    assert "--prefix" in answer(capsys, line)[1]["error"]["remedy"]
    assert answer(capsys, f"{line} --prefix best")[0] == 0
    assert torch.equal(run_file("net.onnx", x := images())[0], model(x))
