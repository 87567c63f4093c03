"""Each of torch's private names is there, and its absence would be heard."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.distributed.fsdp import FSDPModule

import core
from core import _torch


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def erased_node():
    graph = fx.Graph()
    graph.erase_node(node := graph.placeholder("x"))
    return node


@pytest.mark.parametrize("name", _torch.NAMES)
def test_torch_has_the_name(name):
    assert not isinstance(_torch.private(name), _torch.Missing)


def test_each_reader_gives_what_the_core_relies_on():
    x, conv = torch.zeros(4), nn.Conv1d(1, 1, 3, padding=1)
    assert _torch.version_of(x.clone().add_(1)) == _torch.version_of(x) + 1
    assert _torch.base_of(x[1:]) is x
    assert _torch.storage_id(x[1:].untyped_storage()) == _torch.storage_id(x.untyped_storage())
    assert _torch.function_of_context(Doubling.apply(x.requires_grad_()).grad_fn) is Doubling
    assert _torch.is_erased(erased_node())
    assert _torch.compiled_model(torch.compile(conv, backend="eager")) is conv
    assert torch.equal(_torch.conv_forward(conv)(x[None], conv.weight, conv.bias), conv(x[None]))
    assert list(_torch.conv_pads(conv)) == [1, 1]
    assert _torch.padding_finder(nn.ConvTranspose1d(1, 1, 2, 2))(x[None, None], [9], [2], [0], [2], 1, [1]) == [1]
    assert callable(_torch.fsdp_state(FSDPModule))
    assert (_torch.BatchNorm.__name__, _torch.Conv.__name__) == ("_BatchNorm", "_ConvNd")
    with pytest.raises(core.UnsupportedError, match="has no `_version`"):
        _torch.version_of(object())


def test_without_any_of_them_the_core_imports_trains_and_says_what_is_missing():
    script = """
import pkgutil, warnings, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_renamed" if "._" in name or ":_" in name else name)
import core
layer, x = core.nn.QuantLinear(2, 2, input_quant=core.quant.Int(4)), torch.randn(3, 2)
with warnings.catch_warnings(record=True) as said:
    layer(x).sum().backward()
assert layer.weight.grad.any() and any("has no `torch._C" in str(each.message) for each in said)
try:
    core.summary(layer, x)
except core.UnsupportedError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert "has no `torch.utils._pytree`" in run.stdout, run.stderr


def test_no_other_module_names_them():
    found = []
    for path in Path(core.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.name != "_torch.py" else ():
            names = [ast.unparse(node).partition("(")[0]] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            for parts in (name.split(".") for name in names):
                if parts[0] in ("torch", "nn", "fx", "F") and any(x[:1] == "_" and x[:2] != "__" for x in parts):
                    found.append((path.name, ".".join(parts)))
    assert found == []
