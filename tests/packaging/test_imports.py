import ast
import importlib
import importlib.resources
import subprocess
import sys
from pathlib import Path

import pytest

PLUGINS = [f"core_plugin_{name}" for name in ("dpuv1", "dpuv2", "finn", "llm", "pyxir", "qonnx", "standard", "tflite")]
PUBLIC = [
    "core",
    "core.backend",
    "core.backend.onnx",
    "core.backend.onnx.ops",
    "core.function",
    "core.graph",
    "core.graph.signatures",
    "core.graph.wrappers",
    "core.nn",
    "core.ptq",
    "core.quant",
    "core.testing",
]


def test_importing_and_training_load_neither_onnx_nor_a_plugin():
    script = """
import sys, torch, core
core.nn.QuantLinear(2, 2, input_quant=core.quant.Int(4))(torch.randn(3, 2)).sum().backward()
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True, text=True).stdout
    assert "core" in loaded.split()
    assert not {"onnx", "onnx_ir", "onnxscript", "onnxruntime", "qonnx", "rich", "pluggy", *PLUGINS} & set(
        loaded.split()
    )


@pytest.mark.parametrize("name", PUBLIC + PLUGINS)
def test_every_listed_name_exists(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("package", ["core", *PLUGINS])
def test_packages_are_marked_as_typed(package):
    assert (importlib.resources.files(package) / "py.typed").is_file()


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_imports_only_public_names_of_the_core(plugin):
    sources = Path(importlib.import_module(plugin).__file__).parent.rglob("*.py")
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "core"]
    assert imports
    for node in imports:
        assert node.module in PUBLIC
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
