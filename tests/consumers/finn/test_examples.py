"""The examples as a user runs them, on scikit-learn's digits in the place of MNIST, and their files through FINN."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from finn_flow import build_file
from sklearn.datasets import load_digits

from core_plugin_finn.execution import execute

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("command", "layers"),
    [
        ("tfc.py --weights 1 --activations 2 --epochs 6", 4),
        ("cnv.py --weights 4 --activations 4 --epochs 5 --width 4", 9),
    ],
)
def test_an_example_learns_and_its_file_builds(command, layers, tmp_path):
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)]).astype(np.uint8)
    parts = {"x_train": images[20:], "y_train": digits.target[20:], "x_test": images[:20], "y_test": digits.target[:20]}
    np.savez(tmp_path / "digits.npz", **parts)
    script, *options = command.split()
    arguments = [sys.executable, EXAMPLES / script, *options, "--data", "digits.npz", "--output", "net.onnx"]
    assert "differ from PyTorch's: 0 of 200" in subprocess.check_output(arguments, cwd=tmp_path, text=True)
    proto, x = onnx.load(tmp_path / "net.onnx"), images[:10, None].astype(np.float32) / 127.5 - 0.25
    design = build_file(proto, x, execute(proto, [x[:1]])[proto.graph.output[0].name])
    assert design.count("MVAU") == layers
    assert (design.outputs["minimize_bit_width_initial"].argmax(1) == digits.target[:10]).mean() > 0.5
