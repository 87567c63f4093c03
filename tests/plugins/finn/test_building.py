"""`write_build` and `estimate`, as far as they go without FINN."""

import ast

import numpy as np
import onnx
import pytest
import torch
from models import calibrated, cnn, images, po2
from torch import nn

import core
from core import nn as qnn
from core_plugin_finn import estimate, write_build

SETTINGS = {"board": "Pynq-Z1", "target_fps": 1000}


@pytest.fixture(scope="module")
def exported():
    model = calibrated(cnn(), images())
    return model, core.export(model, "finn", images(), verify=False)


def custom_steps(folder):
    names = {getattr(node, "name", "") for node in ast.parse((folder / "build.py").read_bytes()).body}
    return {name for name in names if name.startswith("step_")} - {"step_verify_layers"}


def test_the_folder_holds_the_file_and_the_models_own_outputs(exported, tmp_path):
    model, artifact = exported
    folder = write_build(artifact, tmp_path / "my 'first' build", board=" pynq_z1", target_fps=2e3)
    assert onnx.load(folder / "model.onnx") == artifact.model
    x = torch.tensor(np.load(folder / "input.npy"))
    np.testing.assert_array_equal(np.load(folder / "expected_output.npy"), model(x).detach())
    assert len(x.unique(dim=0)) > 1
    assert {"BOARD = 'Pynq-Z1'", "TARGET_FPS = 2000"} <= {
        line.partition("  #")[0] for line in (folder / "build.py").read_text().splitlines()
    }
    assert custom_steps(folder) == set()


def test_the_script_has_the_steps_that_its_network_needs(tmp_path):
    model = nn.Sequential(qnn.QuantIdentity(po2(4)), nn.Upsample(scale_factor=2), qnn.QuantConv2d(2, 2, 3))
    folder = write_build(core.export(calibrated(model, images()), "finn", verify=False), tmp_path, **SETTINGS)
    assert custom_steps(folder) == {"step_upsampling"}


def test_an_edited_script_is_kept(exported, tmp_path):
    path = write_build(exported[1], tmp_path, **SETTINGS) / "build.py"
    write_build(exported[1], tmp_path, board="ZCU104", target_fps=5)
    assert not list(tmp_path.glob("*.old*"))
    path.write_text(edited := path.read_text() + "# mine\n")
    write_build(exported[1], tmp_path, **SETTINGS)
    assert (tmp_path / "build.py.old").read_text() == edited


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"board": "ZCU140"}, "Did you mean 'ZCU10"),
        ({"board": "xc7z020-1'; import os #"}, "no board"),
        ({"inputs": torch.full((2, 2, 6, 6), torch.nan)}, "NaN"),
        ({"target_fps": 0}, "from 1 up"),
        ({"target_fps": "1000"}, "from 1 up"),
        ({"target_fps": 1e9}, "one frame in each cycle"),
        ({"inputs": torch.zeros(2, 6, 6)}, r"\(batch, 2, 6, 6\)"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(exported, options, words, tmp_path):
    with pytest.raises(core.ConfigError, match=words):
        write_build(exported[1], tmp_path / "build", **(SETTINGS | options))
    assert not (tmp_path / "build").exists()


def test_another_targets_file_is_refused(exported, tmp_path):
    with pytest.raises(core.ConfigError, match="a file for 'qonnx'"):
        write_build(core.export(exported[0], "qonnx", images(), verify=False), tmp_path, **SETTINGS)


def test_estimate_says_how_to_get_finn():
    with pytest.raises(core.ConfigError, match="pip install finn-plus"):
        estimate(cnn(), images(), **SETTINGS)
