import math

import pytest
import torch
from models import calibrated
from runtime import run_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.ReLU(), nn.Linear(64, 5)), torch.randn(50, 32)
    return model, calibrated(core.quantize(model, "standard", x[:1], weight_bits=3), x), x


@pytest.mark.parametrize(
    ("target", "options"), [("standard", {}), ("standard", {"dynamic_batch": False}), ("qonnx", {})]
)
def test_a_file_beside_the_float_model(models, target, options, tmp_path):
    model, quantized, x = models
    artifact = core.export(quantized, target, x[:4], tmp_path / "net.onnx", **options)
    found = core.compare(model.train(), artifact, DataLoader(TensorDataset(x, x[:, 0]), 15))
    assert model.training
    with torch.no_grad():
        wanted, got = model.eval()(x), quantized(x)
    assert found.agreement == (wanted.argmax(1) == got.argmax(1)).sum().item() / 50 < 1
    assert found.sqnr == pytest.approx(20 * math.log10(wanted.norm() / (wanted - got).norm()), abs=0.01)
    assert (found.samples, found.size) == (50, (tmp_path / "net.onnx").stat().st_size)
    assert found.reference_size == 4 * (33 * 64 + 65 * 5)
    assert min(found.latency, found.reference_latency) > 0
    assert f"{found.size:,}" in str(found)


def test_two_models_and_two_files(models):
    model, quantized, x = models
    found, artifact = core.compare(model, quantized, [x.numpy()]), core.export(quantized, "standard")
    assert (found.size, found.latency, "dB" in str(found)) == (None, None, True)
    assert torch.equal(run_file(artifact.model, x)[0], quantized(x))
    for reference in (quantized, artifact):
        assert (lambda same: (same.agreement, same.sqnr))(core.compare(reference, artifact, x)) == (1, math.inf)


def test_images_agree_by_pixel():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 5, 5)
    other = nn.Sequential(model, nn.ReLU())
    assert core.compare(model, other, x).agreement == (model(x).argmax(1) == other(x).argmax(1)).sum().item() / 100


def test_mistakes(models):
    model, quantized, x = models
    for arguments, words in (
        ((model, nn.Linear(32, 2), [x]), "shapes"),
        ((model, quantized, []), "no data"),
        ((model, "net.onnx", [x]), "Artifact"),
    ):
        with pytest.raises(core.ConfigError, match=words):
            core.compare(*arguments)


def test_dicts_pair_by_key_and_the_classes_may_lie_elsewhere():
    class Heads(nn.Module):
        def __init__(self, signs):
            super().__init__()
            self.signs = signs

        def forward(self, x):
            return {key: sign * x for key, sign in self.signs.items()}

    x = torch.randn(4, 3, 9)
    assert core.compare(Heads({"a": 1, "b": -1}), Heads({"b": -1, "a": 1}), x).sqnr == math.inf
    shifted = Heads({"a": torch.tensor([1, 1, 9])[:, None]})
    assert core.compare(Heads({"a": 1}), shifted, x).agreement == 1
    assert core.compare(Heads({"a": 1}), shifted, x, class_dim=1).agreement < 1
