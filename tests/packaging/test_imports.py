import importlib
import importlib.resources
import subprocess
import sys

import pytest

PUBLIC = ["core", "core.backend", "core.backend.onnx", "core.function", "core.nn", "core.quant", "core_plugin_standard"]


def test_importing_and_training_load_neither_onnx_nor_a_plugin():
    script = """
import sys, torch, core
core.nn.QuantLinear(2, 2, input_quant=core.quant.Int(4))(torch.randn(3, 2)).sum().backward()
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True, text=True).stdout
    assert "core" in loaded.split()
    assert not {"onnx", "onnx_ir", "onnxscript", "onnxruntime", "core_plugin_standard", "rich"} & set(loaded.split())


@pytest.mark.parametrize("name", PUBLIC)
def test_every_listed_name_exists(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("package", ["core", "core_plugin_standard"])
def test_packages_are_marked_as_typed(package):
    assert (importlib.resources.files(package) / "py.typed").is_file()
