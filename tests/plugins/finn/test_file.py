"""The form of the file, and its thresholds, against qonnx."""

import json

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from dataflow_networks import make_gains_hostile, rich_in_ties
from models import Lambda, Parallel, apply, calibrated, cnn, fixed, images, po2
from qonnx_runtime import assert_computes, attributes, datatype, nodes, run_qonnx
from runtime import initializers, operators
from torch import nn

import core
from core import nn as qnn
from core.quant import Binary, Fixed, Int, IntBias, Ternary, Trunc
from core_plugin_finn import FINNManager, export_finn_onnx

HAND_ON = {"return_quant_tensor": True}
WEIGHTS = {"weight_quant": po2(3), "bias": False}


def test_the_file_holds_integers_with_their_types(tmp_path):
    x = rich_in_ties(8, 2, 6, 6)
    model = calibrated(cnn(), x)
    artifact = export_finn_onnx(model, (1, 2, 6, 6), tmp_path / "a.onnx")
    proto, stored = artifact.model, initializers(artifact.model)
    assert core.targets()["finn"] is FINNManager
    assert artifact.verification.exact
    assert artifact.verification.executor.startswith("qonnx")
    assert operators(proto) == {"MultiThreshold": 2, "Conv": 1, "Reshape": 1, "MatMul": 1, "Mul": 1, "Add": 1}
    (conv,), (_, after) = nodes(proto, "Conv"), nodes(proto, "MultiThreshold")
    assert (len(conv.input), after.input[0], attributes(after)["out_dtype"]) == (2, conv.output[0], "UINT4")
    assert datatype(proto, conv.input[1]) == "INT4"
    np.testing.assert_array_equal(stored[conv.input[1]], model.conv.quant_weight().codes())
    thresholds = stored[after.input[1]]
    assert (thresholds.shape, thresholds.dtype) == ((4, 15), np.float32)
    np.testing.assert_array_equal(thresholds, np.sort(thresholds.round()))
    assert_computes(proto, model, x)
    assert torch.equal(artifact.run(x), model(x))
    core.export(model, "finn", x, tmp_path / "b.onnx", verify=False)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize("step", [1 / 16, 0.07])
def test_thresholds_are_right_for_every_sum(step):
    """Each channel's sum is the input's code, or its negative, and the inputs are all the codes."""
    acts = [qnn.QuantIdentity(fixed(0.25, 4, rounding=rounding)) for rounding in reference.ROUND]
    acts += [qnn.QuantReLU(fixed(0.3, 3)), qnn.QuantHardTanh(fixed(0.25, 4)), qnn.QuantSigmoid(fixed(1 / 16, 4))]
    acts += [qnn.QuantTanh(fixed(1 / 8, 4)), qnn.QuantActivation(nn.GELU(), fixed(0.25, 4, signed=False))]
    acts += [qnn.QuantActivation(lambda x: -x.exp(), fixed(0.25, 4)), qnn.QuantActivation(nn.PReLU(6), fixed(0.25, 4))]
    acts += [
        qnn.QuantIdentity(spec)
        for spec in (Binary(), Ternary(), Int(3, symmetric=False, scale=Fixed(0.25, zero_point=3)))
    ]
    acts += [qnn.QuantIdentity(fixed([0.25, 0.5] * 3, 3, per_channel=True), channels=6)]
    acts += [nn.Sequential(qnn.QuantIdentity(fixed(1 / 8, 12)), nn.ELU(), apply(lambda x: 1 - x / 3), acts[0])]

    def branch(act):
        layer, norm = qnn.QuantLinear(1, 6, weight_quant=fixed(1.0, 2), bias=False), nn.BatchNorm1d(6, eps=1e-12)
        layer.weight.data = torch.tensor([[1.0], [-1.0]] * 3)
        norm.bias.data = torch.tensor([0.0, 0.125, 0.125, 0.0, 0.375, -0.3])
        return nn.Sequential(layer, make_gains_hostile(norm), act)

    model = nn.Sequential(qnn.QuantIdentity(fixed(step, 7)), Parallel(map(branch, acts))).eval()
    x = torch.arange(-64.0, 64.0)[:, None] * step
    proto = core.export(model, "finn", x, verify=False).model
    assert_computes(proto, model, x)
    stored = initializers(proto)
    assert len(nodes(proto, "MultiThreshold")) == len(acts) + 1
    assert all(np.abs(stored[node.input[1]]).max() <= 65 for node in nodes(proto, "MultiThreshold")[1:])
    assert not [
        node for node in nodes(proto, "Mul") if node.input[0] in {each.output[0] for each in nodes(proto, "MatMul")}
    ]


def test_a_float_input_is_split_at_the_very_float_that_the_model_splits_at():
    acts = [qnn.QuantIdentity(fixed(scale, 3, rounding=each)) for each in reference.ROUND for scale in (0.25, 0.3)]
    acts += [qnn.QuantIdentity(Binary()), nn.Sequential(apply(lambda x: 0.5 - 2 * x), acts[0])]
    edges = torch.cat([torch.arange(-12, 12) * scale / 2 for scale in (0.25, 0.3)])
    x = torch.stack([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), edges * 1e12, -edges * 0])
    model = Parallel(acts).eval()
    assert_computes(core.export(model, "finn", x).model, model, x)


def test_a_negative_gain_goes_into_the_weights():
    layer, norm = qnn.QuantLinear(2, 2, weight_quant=fixed(1.0, 2, narrow=False), bias=False), nn.BatchNorm1d(2)
    layer.weight.data, norm.weight.data = torch.tensor([[1.0, -1.0], [-2.0, 1.0]]), torch.tensor([1.0, -1.0])
    model = nn.Sequential(qnn.QuantIdentity(fixed(1.0, 3)), layer, norm, qnn.QuantIdentity(fixed(1.0, 3))).eval()
    proto = core.export(model, "finn", torch.randn(2, 2)).model
    weight = nodes(proto, "MatMul")[0].input[1]
    assert initializers(proto)[weight].T.tolist() == [[1, -1], [2, -1]]
    assert datatype(proto, weight) == "INT3"
    assert layer.weight.tolist() == [[1, -1], [-2, 1]]


def test_thresholds_move_ahead_of_pools_and_signs_get_one_bit():
    binary = {"weight_quant": Binary(power_of_two=True), "bias": False}
    model = nn.Sequential(
        *(qnn.QuantIdentity(Binary()), qnn.QuantConv2d(2, 6, 3, **binary), nn.BatchNorm2d(6), nn.MaxPool2d(2)),
        *(nn.Flatten(), qnn.QuantIdentity(Binary()), qnn.QuantLinear(24, 3, **binary)),
    )
    proto = core.export(make_gains_hostile(model).eval(), "finn", images()).model
    order = ["MultiThreshold", "Conv", "MultiThreshold", "MaxPool", "Reshape", "MatMul", "Mul"]
    assert [node.op_type for node in proto.graph.node] == order
    assert [attributes(node)["out_dtype"] for node in nodes(proto, "MultiThreshold")] == ["BIPOLAR", "INT2"]
    assert datatype(proto, nodes(proto, "Conv")[0].input[1]) == "BIPOLAR"
    assert_computes(proto, model, images())


def test_pools_accumulators_and_joins():
    def summed(*layers):
        return nn.Sequential(qnn.QuantConv2d(2, 2, 3, padding="same", **WEIGHTS, **HAND_ON), *layers)

    relu = qnn.QuantReLU(po2(2))
    branches = [qnn.QuantAvgPool2d(2, output_quant=Trunc(3)), qnn.QuantAdaptiveAvgPool2d(2, output_quant=Trunc(4))]
    branches += [qnn.QuantAvgPool2d(2, 1, 1, divisor_override=8), nn.AvgPool2d((2, 1)), nn.AdaptiveMaxPool2d(3)]
    branches += [summed(qnn.TruncQuantAccumulator(4)), summed(qnn.ClampQuantAccumulator(5)), summed(nn.Flatten())]
    branches += [summed(qnn.ClampQuantAccumulator(24)), summed(qnn.TruncQuantAccumulator(10), relu)]
    branches += [summed(relu, apply(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)))]
    branches += [Lambda(lambda m, x: torch.add(x, m.relu(x), alpha=2) - x * 0.5, relu=relu)]
    branches += [Lambda(lambda m, x: torch.cat([x, m.relu(x), -x], -3), relu=relu)]
    branches += [qnn.QuantConv2d(2, 4, (2, 3), (2, 1), (0, 2), (1, 2), 2, weight_quant=po2(3), bias_quant=IntBias())]
    x = rich_in_ties(6, 2, 6, 6)
    model = calibrated(nn.Sequential(qnn.QuantIdentity(po2(4), **HAND_ON), Parallel(branches)), x)
    proto = core.export(model, "finn", x).model
    assert attributes(nodes(proto, "QuantAvgPool2d")[0]) == {
        "kernel": 2,
        "stride": 2,
        "ibits": 4,
        "obits": 3,
        "signed": 1,
    }
    with torch.no_grad():
        expected = [y.value if isinstance(y, core.QuantTensor) else y for y in model(x)]
    torch.testing.assert_close(run_qonnx(proto, x), expected, rtol=0, atol=0)


def test_named_inputs_and_outputs_a_layer_called_twice_and_constants():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (
                qnn.QuantIdentity(fixed(0.25, 4), **HAND_ON),
                qnn.QuantReLU(fixed(1.0, 3), **HAND_ON),
            )
            self.layer = qnn.QuantLinear(4, 3, weight_quant=po2(4), bias_quant=IntBias())
            self.octaves = nn.Parameter(torch.tensor([1.0, -1.0, 0.0]))

        def forward(self, a, b):
            first = self.layer(self.left(a.view(len(a), -1)))
            return {"scaled": first * (2 * self.octaves).exp2(), "odds": self.layer(self.right(b)).softmax(1)}

    model, a, b = Net().eval(), torch.randn(5, 2, 2), 3 * torch.randn(5, 4)
    artifact = core.export(model, "finn", {"a": a, "b": b})
    assert [value.name for value in (*artifact.model.graph.input, *artifact.model.graph.output)] == [
        "a",
        "b",
        "scaled",
        "odds",
    ]
    assert [(problem.layer, problem.severity) for problem in artifact.report.problems] == [("softmax", "warning")]
    torch.testing.assert_close(run_qonnx(artifact.model, a, b), list(model(a, b).values()), rtol=0, atol=1e-6)


def test_integer_input_takes_codes_and_says_how_to_make_them():
    x = images()
    model = nn.Sequential(
        apply(lambda x: 2 * x - 1), nn.Flatten(), qnn.QuantLinear(72, 3, input_quant=fixed(1 / 64, 10))
    )
    model[2].weight_quant, model[2].bias_quant = po2(4), IntBias()
    artifact = core.export(model.eval(), "finn", x, integer_input=True)
    proto = artifact.model
    assert (datatype(proto, "input"), nodes(proto, "MultiThreshold")) == ("INT10", [])
    (entry,) = proto.metadata_props
    facts = json.loads(entry.value)
    assert (entry.key, facts["scale"], facts["min"], facts["max"]) == ("integer_input.input", [1 / 64], [-512], [511])
    assert torch.equal(run_qonnx(proto, ((2 * x - 1) * 64).round().clamp(-512, 511))[0], model(x))
    assert torch.equal(artifact.run(x), model(x))
    assert core.verify(model, artifact, [images(3)]).samples == 3


def test_a_wrong_threshold_is_caught_and_named():
    class Faulty(FINNManager):
        def finish(self, model):
            table = next(
                each for each in model.graph.initializer if each.name == nodes(model, "MultiThreshold")[1].input[1]
            )
            table.raw_data = (np.frombuffer(table.raw_data, np.float32) + 1).tobytes()
            return model

    with pytest.raises(core.VerificationError) as caught:
        core.export(calibrated(cnn(), images()), Faulty, images())
    assert caught.value.layer == "act"
