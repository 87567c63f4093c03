"""The core's own writer gives the graph that torch's exporter gives, and leaves to it what it does not know."""

import pytest
import torch
from fingerprints import fingerprint
from models import Lambda, calibrated, images, po2
from stored import residual_for

import core
from core.backend.onnx import exporter
from core.nn import QuantConv2d

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def both_ways(monkeypatch, model, target, x):
    """Whether the direct writer took the model, and the fingerprints with it and without."""
    taken, write = [], exporter.write_directly
    monkeypatch.setattr(exporter, "write_directly", lambda *args: taken.append(write(*args)) or taken[-1])
    first = core.export(model, target, x).model
    monkeypatch.setattr(exporter, "write_directly", lambda *args: None)
    return taken[0] is not None, fingerprint(first), fingerprint(core.export(model, target, x, verify=False).model)


@pytest.mark.parametrize("target", ["standard", "finn", "qonnx", "dpuv2"])
def test_a_residual_network_needs_no_exporter(monkeypatch, target):
    model, x = residual_for(target), torch.randn(4, 2, 8, 8)
    is_direct, direct, exported = both_ways(monkeypatch, calibrated(model, x), target, x[:1])
    assert is_direct
    assert direct == exported


@pytest.mark.parametrize(
    ("function", "is_known"),
    [(lambda y: y.view(y.shape[0], -1).tanh(), True), (lambda y: y.cumsum(1), False), (lambda y: y * 0.5, False)],
)
def test_ordinary_operators(monkeypatch, function, is_known):
    model = Lambda(lambda m, x: function(m.conv(x)), conv=QuantConv2d(2, 4, 3, input_quant=po2(), weight_quant=po2()))
    is_direct, direct, exported = both_ways(monkeypatch, calibrated(model, images()), "standard", images(2))
    assert (is_direct, direct) == (is_known, exported)
