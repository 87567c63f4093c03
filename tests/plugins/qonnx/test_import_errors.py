"""What `import_model` refuses, and in which words."""

import math
import random

import onnx
import pytest
import torch
from qonnx_files import Graph, keras_cnn, sixteenths

import core
from core_plugin_qonnx import import_model
from core_plugin_qonnx.importer.operators import CONVERTERS, elementwise

UNSUPPORTED = {
    "Cos node 'cos0': the operator Cos cannot be imported. Nor can Sin": lambda g: g.Sin(g.Cos("x")),
    "the operator acme::Relu": lambda g: g.Relu("x", domain="acme"),
    "MultiThreshold.*converted from": lambda g: g.MultiThreshold("x", [[0.5]], out_dtype="BINARY"),
    "QuantizeLinear.*QCDQToQuant": lambda g: g.DequantizeLinear(g.QuantizeLinear("x", 0.5), 0.5),
    "scale is computed from the input": lambda g: g.quant("x", g.ReduceMax("x")),
    "bit width is 2.5": lambda g: g.quant("x", bits=2.5),
    "bit width varies": lambda g: g.quant("x", bits=[2.0, 3.0, 4.0, 5.0]),
    "no rounding mode 'NEAR'": lambda g: g.quant("x", mode="NEAR"),
    "casts a tensor of the model to int64": lambda g: g.Cast("x", to=7),
    "no nearest interpolation": lambda g: g.Resize("x", "", [1.0, 2.0]),
}
DAMAGED = {
    "nothing gives the tensor 'z'": lambda g: g.Relu("z"),
    "depends on its own result": lambda g: g.Add("x", "add0_0"),
    "holds NaN": lambda g: g.MatMul("x", torch.full((4, 2), math.nan)),
    "NaN or infinity": lambda g: g.MatMul("x", torch.full((4, 2), math.inf)),
    "a scale is zero": lambda g: g.quant("x", 0.0),
    "`signed` is missing": lambda g: g.Quant("x", 1.0, 0.0, 4.0),
    "input 3 is missing": lambda g: g.Quant("x", 1.0, 0.0, signed=1, narrow=0),
    r"cannot run on inputs of the shapes \(1, 4\), \(5, 2\)": lambda g: g.MatMul("x", g.weight(5, 2)),
}


@pytest.mark.parametrize("words", UNSUPPORTED | DAMAGED)
def test_a_node_is_refused_with_its_cause(words, tmp_path):
    g, kind = Graph((1, 4)), core.UnsupportedError if words in UNSUPPORTED else core.ConfigError
    with pytest.raises(kind, match=f"(?s){words}") as caught:
        import_model(g.save(tmp_path / "a.onnx", (UNSUPPORTED | DAMAGED)[words](g)))
    assert caught.value.layer
    assert caught.value.remedy


def test_what_is_no_qonnx_file(tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({"weight": torch.ones(3)}, tmp_path / "model.pt")
    cases = {"missing.onnx": "No such file", ".": "cannot be opened", "empty.onnx": "it is empty"}
    for name, words in (cases | {"text.onnx": "no ONNX file", "model.pt": "checkpoint"}).items():
        with pytest.raises(core.ConfigError, match=f"(?s){name}: .*{words}.*Remedy"):
            import_model(str(tmp_path / name))
    with pytest.raises(core.ConfigError, match="cannot be a ModelProto"):
        import_model(onnx.ModelProto())


def test_a_file_that_is_cut_short_or_has_a_wrong_byte(tmp_path):
    path = keras_cnn(tmp_path / "a.onnx")
    content, rng, x = path.read_bytes(), random.Random(0), sixteenths(2, 6, 6, 2)
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(core.ConfigError, match="damaged"):
            import_model(path)
    for place in rng.sample(range(len(content)), 20):
        path.write_bytes(content[:place] + bytes([rng.randrange(256)]) + content[place + 1 :])
        try:  # the file has no checksum, so another weight or name goes unnoticed
            import_model(path)(x)
        except core.CoreError:
            continue


def test_external_data(tmp_path):
    path, x = keras_cnn(tmp_path / "a.onnx"), sixteenths(2, 6, 6, 2)
    expected = import_model(path)(x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="a.data", size_threshold=0)
    assert torch.equal(import_model(path)(x), expected)
    (tmp_path / "a.data").write_bytes(b"short")
    with pytest.raises(core.ConfigError, match=r"external data|damaged"):
        import_model(path)
    (tmp_path / "a.data").unlink()
    with pytest.raises(core.ConfigError, match="external data"):
        import_model(path)


@pytest.mark.parametrize(
    ("shape", "node"),
    [(("batch", 4), lambda g: g.Softmax("x", axis=0)), ((1, 2, "length"), lambda g: g.Reshape("x", [1, -1, 2]))],
)
def test_an_open_size_that_the_operators_need(shape, node, tmp_path):
    g = Graph(shape)
    with pytest.raises(core.UnsupportedError, match=r"leaves dimension . of the input 'x' open"):
        import_model(g.save(tmp_path / "a.onnx", node(g)))


def test_inputs_that_do_not_fit(tmp_path):
    model = import_model(keras_cnn(tmp_path / "a.onnx"))
    with pytest.raises(core.ConfigError, match=r"\(1, 6, 6, 2\), and the input has \(3, 2, 6, 6\)"):
        model(torch.randn(3, 2, 6, 6))
    with pytest.raises(core.ConfigError, match="from_numpy"):
        model(torch.randn(3, 6, 6, 2).numpy())
    g = Graph((2, 5))
    with pytest.raises(core.ConfigError, match="multiple of 2"):
        import_model(g.save(tmp_path / "b.onnx", g.Softmax("x", axis=0)))(torch.randn(3, 5))


def test_a_node_that_is_converted_wrongly_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Relu"), elementwise._identity)
    with pytest.raises(core.VerificationError, match="Relu node 'relu"):
        import_model(keras_cnn(tmp_path / "a.onnx"))
