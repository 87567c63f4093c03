"""Networks trained in Brevitas, through its QONNX export and `import_model`."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from finn_flow import build
from models import Lambda
from sklearn.datasets import load_digits
from torch import nn

import core
from core.nn import WeightedLayer
from core_plugin_qonnx import import_model

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of optional packages
    import brevitas.nn as bnn
    from brevitas import quant
    from brevitas.export import export_qonnx

HAND_ON = {"return_quant_tensor": True}
DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.images[:, None] / 16).float(), torch.tensor(DIGITS.target)
UNSEEN = IMAGES[1500:]


def cnn(weight=quant.Int8WeightPerTensorFloat, act=quant.Uint8ActPerTensorFloat, bias=None, pool=None):
    weights = {"weight_quant": weight, "weight_bit_width": 4}
    layers = [bnn.QuantIdentity(act, **HAND_ON), bnn.QuantConv2d(1, 8, 3, padding=1, bias=False, **weights)]
    layers += [nn.BatchNorm2d(8), bnn.QuantReLU(act, bit_width=4, **HAND_ON), nn.MaxPool2d(2)]
    layers += [bnn.QuantConv2d(8, 32, 3, bias_quant=bias, **weights), bnn.QuantReLU(act, bit_width=4, **HAND_ON)]
    layers += [bnn.TruncAvgPool2d(2, bit_width=4, float_to_int_impl_type=pool)] if pool else []
    return nn.Sequential(*layers, nn.Flatten(), bnn.QuantLinear(32 if pool else 128, 10, bias_quant=bias, **weights))


def binary():
    weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst, "bias": False}
    layers = [bnn.QuantIdentity(), bnn.QuantConv2d(1, 16, 3, **weights), nn.BatchNorm2d(16)]
    layers += [bnn.QuantIdentity(quant.SignedBinaryActPerTensorConst), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, bnn.QuantLinear(144, 10, **weights))


def residual():
    parts = {"conv": bnn.QuantConv2d(8, 8, 3, padding=1, groups=2), "add": bnn.QuantEltwiseAdd()}
    stem = [bnn.QuantIdentity(), bnn.QuantConv2d(1, 8, 3, stride=2), bnn.QuantReLU()]
    block = [Lambda(lambda m, x: m.add(m.conv(x), x), **parts), bnn.QuantConvTranspose2d(8, 4, 2), bnn.QuantReLU()]
    return nn.Sequential(*stem, *block, nn.Flatten(), bnn.QuantLinear(64, 10))


NETWORKS = {
    "default": cnn,
    "per_channel": lambda: cnn(quant.Int8WeightPerChannelFloat, bias=quant.Int32Bias),
    "fixed_point": lambda: cnn(quant.Int8WeightPerTensorFixedPoint, quant.Uint8ActPerTensorFixedPoint, quant.Int16Bias),
    "zero_points": lambda: cnn(quant.ShiftedUint8WeightPerChannelFloat, quant.ShiftedUint8ActPerTensorFloat),
    "rounded_pool": lambda: cnn(bias=quant.Int32Bias, pool="round"),
    "floored_pool": lambda: cnn(bias=quant.Int32Bias, pool="floor"),
    "binary": binary,
    "residual": residual,
}


def train(model, steps, rate):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for batch in torch.randint(1500, (steps, 50)):
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
        optimizer.step()
    return accuracy(model.eval())


def accuracy(model):
    return (model(UNSEEN).argmax(1) == LABELS[1500:]).float().mean()


def trained(name, path, **options):
    """The Brevitas model, its outputs, and the imported model."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of torch's deprecations
        source = NETWORKS[name]()
        assert train(source, 80, 0.01) > 0.6
        export_qonnx(source, IMAGES[:1], export_path=str(path), **options)
        return source, source(UNSEEN).detach(), import_model(path)


def assert_equal_up_to_noise(found, expected):
    """Float noise may move a value that lies on the border between two codes, and so change a rare image's scores."""
    differs = ((found - expected).abs() > 1e-5 * expected.abs().max()).any(1)
    assert differs.sum() <= 2
    assert torch.equal(found.argmax(1), expected.argmax(1))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_outputs_and_the_weights_are_brevitass(name, tmp_path):
    source, expected, model = trained(name, tmp_path / "a.onnx", dynamo=False)
    assert_equal_up_to_noise(model(UNSEEN), expected)
    theirs = [layer for layer in source.modules() if hasattr(layer, "quant_weight")]
    ours = [layer for layer in model.children() if isinstance(layer, WeightedLayer)]
    for old, new in zip(theirs, ours, strict=True):
        assert torch.equal(new.quant_weight().codes().int(), old.quant_weight().int().int())
        assert torch.equal(new.quant_weight().scale.unique(), old.quant_weight().scale.unique())


def test_a_file_of_the_dynamo_exporter_trains_on(tmp_path):
    _, expected, model = trained("default", tmp_path / "a.onnx", dynamo=True, verbose=False)
    assert_equal_up_to_noise(model(UNSEEN), expected)
    before = accuracy(model)
    assert train(model, 150, 0.002) > before


def test_it_exports_to_our_targets_and_builds_in_finn(tmp_path):
    _, expected, model = trained("fixed_point", tmp_path / "a.onnx", dynamo=False)
    for target in ("qonnx", "hls4ml", "finn"):
        artifact = core.export(model, target, UNSEEN[:1])
        assert torch.equal(artifact.run(UNSEEN[:16]), expected[:16])
    design = build(artifact, UNSEEN[:8])
    assert design.count("MVAU") == 3
    design.assert_gives(expected[:8])
