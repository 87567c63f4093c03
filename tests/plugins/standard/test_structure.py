"""Models of every shape, against ONNX Runtime."""

import pytest
import reference
import torch
import torch.nn.functional as F
from models import Lambda, Parallel, calibrated, cnn, fixed, images, po2
from runtime import initializers, run_file
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, IntBias, Ternary


def assert_exports(model, draw=images, tolerance=0.0):
    artifact = core.export(calibrated(model, draw(8)), "standard")
    for count in (1, 33):
        x = draw(count)
        expected = model(x)
        expected = expected if isinstance(expected, list) else [expected]
        torch.testing.assert_close(run_file(artifact.model, x), expected, rtol=0, atol=tolerance)
    return artifact


def test_every_rounding_and_width_is_written_exactly():
    specs = [fixed(0.25, bits, rounding=rounding) for rounding in reference.ROUND for bits in (3, 12)]
    specs += [fixed(0.3, 8, rounding="floor"), fixed(0.25, 1, signed=False), fixed(2**-28, 32), Binary(), Ternary()]
    specs += [po2(4, per_channel=True, symmetric=False), po2(8, narrow=True)]

    def ties(count):
        x = torch.randint(-30, 30, (count, 2, 50)) / 8
        return torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1), 1e9 * x], 2)

    assert_exports(Parallel(qnn.QuantIdentity(spec, channels=2) for spec in specs), ties)


def test_weights_of_every_width():
    specs = [po2(1, signed=False), po2(2), po2(16), po2(32, per_channel=True), po2(32, signed=False), Ternary()]
    layers = [qnn.QuantLinear(1, 9, bias=False, weight_quant=spec) for spec in specs]
    assert_exports(Parallel(layers), lambda count: torch.ones(count, 1))


def test_activations():
    layers = [qnn.QuantTanh(None), qnn.QuantSigmoid(None), qnn.QuantActivation(nn.PReLU(), None)]
    layers += [qnn.QuantActivation(F.gelu, None), qnn.QuantHardTanh(fixed(0.3), min_val=0.5, max_val=1.9)]
    layers += [layer(fixed(2**-5), input_quant=fixed(2**-4)) for layer in (qnn.QuantTanh, qnn.QuantSigmoid)]
    assert_exports(Parallel(layers), tolerance=1e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_geometry():
    options = {"input_quant": po2(), "weight_quant": po2(), "bias_quant": IntBias(), "output_quant": po2()}
    geometries = [{"kernel_size": (2, 4), "padding": "same"}, {"kernel_size": 2, "dilation": (2, 3), "groups": 2}]
    geometries += [{"kernel_size": 2, "padding": "same", "padding_mode": "reflect"}]
    geometries += [
        {"kernel_size": 3, "padding": (2, 1), "stride": 2, "padding_mode": m} for m in ("circular", "replicate")
    ]
    assert_exports(Parallel(qnn.QuantConv2d(2, 4, **geometry, **options) for geometry in geometries))


def test_pool_geometry():
    pools = [
        *[
            pool(2, 2, 1, ceil_mode=True)
            for pool in (qnn.QuantMaxPool2d, nn.MaxPool2d, qnn.QuantAvgPool2d, nn.AvgPool2d)
        ],
        qnn.QuantMaxPool2d(2, 3, 1, dilation=3, ceil_mode=True),
        qnn.QuantAvgPool2d(4, 3, 1, ceil_mode=True),
        qnn.QuantAvgPool2d(4, 3, 1, ceil_mode=True, count_include_pad=False),
        qnn.QuantAvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        qnn.QuantAdaptiveAvgPool2d(1),
        qnn.QuantAdaptiveAvgPool2d(1, output_quant=fixed(2**-6)),
        qnn.QuantAdaptiveAvgPool2d((None, 2)),
    ]
    assert_exports(nn.Sequential(qnn.QuantIdentity(fixed(2**-5)), Parallel(pools)), lambda n: torch.randn(n, 2, 7, 6))


def test_adaptive_pools_whose_windows_overlap():
    assert_exports(qnn.QuantAdaptiveAvgPool2d(4, input_quant=po2()), tolerance=1e-6)


def test_a_function_that_the_exporter_gets_wrong_is_refused_before_training():
    model = Lambda(lambda m, x: F.avg_pool2d(m.inp(x), 2, divisor_override=3), inp=qnn.QuantIdentity())
    assert [(p.layer, p.severity) for p in core.check(model, "standard", images()).problems] == [
        ("avg_pool2d", "error")
    ]


def test_a_layer_called_twice_on_different_scales():
    def forward(m, x):
        y = m.act(m.conv(m.coarse(x)))
        y += m.act(m.conv(m.fine(x)))
        return torch.cat([y, m.fine(x)[:, :1]], 1).view(len(x), -1).value

    coarse, fine = (qnn.QuantIdentity(fixed(scale), return_quant_tensor=True) for scale in (1 / 2, 1 / 32))
    conv = qnn.QuantConv2d(2, 2, 3, padding=1, weight_quant=po2(4), bias_quant=IntBias())
    model = Lambda(forward, coarse=coarse, fine=fine, conv=conv, act=qnn.QuantReLU(po2(), return_quant_tensor=True))
    tensors = initializers(assert_exports(model).model)
    assert tensors["conv.bias.scale"] == 16 * tensors["conv_2.bias.scale"]


def test_the_file_does_not_depend_on_return_quant_tensor():
    model = cnn()
    model.conv.bias_quant = model.head.bias_quant = None
    with_flags = core.export(calibrated(model, images()), "standard").model
    model.inp.return_quant_tensor = model.act.return_quant_tensor = False
    assert core.export(model, "standard").model == with_flags


def test_ordinary_operators_in_between():
    def forward(m, x):
        y = m.norm(m.fc(x.flatten(1, 2)))
        y = (y @ y.transpose(1, 2) / y.shape[-1] ** 0.5).softmax(-1) @ m.rnn(y)[0]
        y[:, 0] += 1
        return F.silu(y).mean(1)

    modules = {
        "fc": qnn.QuantLinear(6, 8, input_quant=po2()),
        "norm": nn.LayerNorm(8),
        "rnn": nn.GRU(8, 3, batch_first=True),
    }
    assert_exports(Lambda(forward, **modules), tolerance=1e-5)


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.act = nn.Embedding(10, 3), qnn.QuantReLU(po2(), return_quant_tensor=True)

    def forward(self, tokens, extras, unused=None, *, gain, negate=False):
        y = self.act(self.embedding(tokens) + extras["shift"])
        return {"score": -y if negate else y, "best": (y.argmax(-1), y * gain), "tokens": tokens}


def test_several_inputs_and_outputs_keep_their_names():
    def draw(count):
        tensors = {"tokens": torch.randint(10, (count, 4)), "extras": {"shift": torch.randn(count, 4, 3)}}
        return {"gain": torch.tensor(2.0), "negate": True, **tensors}

    model = Several()
    core.calibrate(model, [draw(5)], progress=False)
    artifact = core.export(model.eval(), "standard")
    graph = artifact.model.graph
    assert [value.name for value in graph.input] == ["tokens", "extras_shift", "gain"]
    assert [value.name for value in graph.output] == ["score", "best_0", "best_1", "tokens_2"]
    batch = draw(7)
    found, expected = artifact.run(**batch), model(**batch)
    assert torch.equal(found["score"], expected["score"].value)
    torch.testing.assert_close(found["best"], expected["best"], rtol=0, atol=0)
    assert core.verify(model, artifact, [batch]).exact
    with pytest.raises(core.ConfigError, match="fixed in the file"):
        artifact.run(**batch | {"negate": False})


def test_an_unbatched_example_gives_a_fixed_shape_with_a_warning():
    layers = [qnn.QuantConv2d(2, 3, 3, input_quant=po2(), weight_quant=po2(), bias=False), qnn.QuantMaxPool2d(2)]
    model, x = nn.Sequential(*layers, qnn.QuantAvgPool2d(2)), images(1)[0]
    with pytest.warns(UserWarning, match="only the example's batch size"):
        artifact = core.export(calibrated(model, x), "standard")
    assert torch.equal(run_file(artifact.model, x)[0], model(x))


def test_a_layer_without_a_handler_is_refused_and_not_dropped():
    unknown = type("Unknown", (qnn.QuantLayer,), {"compute": lambda self, x: -x})()
    with pytest.raises(core.UnsupportedError, match=r"^1: .*no handler for Unknown"):
        core.export(nn.Sequential(qnn.QuantIdentity(fixed(1.0)), unknown), "standard", images())
