"""The ends of a design: thresholds on the input, integer outputs and labels."""

import json

import numpy as np
import pytest
import torch
from models import apply, calibrated, fixed, po2
from qonnx_runtime import attributes, datatype, nodes, run_qonnx
from runtime import operators
from torch import nn

import core
from core import nn as qnn
from core.quant import Int, IntBias


def classifier(last, **options):
    """Few bits, so that classes often have equal scores."""
    torch.manual_seed(0)
    options = {"weight_quant": po2(2, per_channel=True), "bias_quant": IntBias()} | options
    layer, x = qnn.QuantLinear(4, 8, input_quant=fixed(1.0, 2), **options), torch.randn(24, 4)
    layer.weight.data[::2] *= 2
    return calibrated(nn.Sequential(layer, apply(last)), x), x


@pytest.mark.parametrize("flatten_first", [False, True])
def test_an_inputs_thresholds_stand_ahead_of_a_flatten(flatten_first):
    layers = [qnn.QuantIdentity(fixed(1 / 32, 8)), nn.Flatten()][:: -1 if flatten_first else 1]
    model = nn.Sequential(*layers, qnn.QuantLinear(40, 3, weight_quant=po2(3), bias=False)).eval()
    proto = core.export(model, "finn", torch.randn(2, 1, 5, 8)).model
    assert [node.op_type for node in proto.graph.node][:2] == ["MultiThreshold", "Reshape"]


def test_older_readers_find_types_on_thresholds_and_no_layout_on_vectors():
    x = torch.randn(8, 4)
    model = nn.Sequential(qnn.QuantLinear(4, 3, input_quant=po2(4), weight_quant=po2(3)), qnn.QuantReLU(po2(2)))
    proto = core.export(calibrated(model, x), "finn", x).model
    on_floats, on_sums = nodes(proto, "MultiThreshold")
    assert "INT" in datatype(proto, on_sums.input[1])
    assert "data_layout" not in attributes(on_floats) | attributes(on_sums)


@pytest.mark.parametrize(
    ("last", "count"),
    [
        (lambda y: y.argmax(1), 1),
        (lambda y: torch.max(y, dim=-1, keepdim=True).indices, 1),
        (lambda y: (-y).argmax(1), 1),
        (lambda y: y.argsort(dim=1, descending=True, stable=True)[:, :3], 3),
    ],
)
def test_labels_come_from_integers_and_ties_go_as_in_torch(last, count):
    model, x = classifier(last)
    best = model[0](x).topk(2).values
    assert (best[:, 0] == best[:, 1]).any()
    assert core.check(model, "finn", x[:1], rehearse=False).problems == ()
    artifact = core.export(model, "finn", x[:1], verify=False)
    assert artifact.model.graph.node[-1].op_type == "TopK"
    assert [size.dim_value for size in artifact.model.graph.output[0].type.tensor_type.shape.dim] == [1, count]
    assert torch.equal(artifact.run(x), model(x))


def test_topk_gives_the_same_scores_and_warns_of_ties():
    model, x = classifier(lambda y: y.topk(3).indices)
    (problem,) = core.check(model, "finn", x[:1]).problems
    assert "equal scores" in problem.message
    labels, scores = core.export(model, "finn", x[:1]).run(x), model[0](x)
    assert torch.equal(labels, scores.argsort(dim=1, descending=True, stable=True)[:, :3])


@pytest.mark.parametrize(
    ("last", "options", "words"),
    [
        (lambda y: y.argmax(1), {"bias_quant": None, "weight_quant": Int(4, per_channel=True)}, "one grid"),
        (lambda y: y.argmin(1), {}, "only the indices"),
    ],
)
def test_what_integers_cannot_rank_goes_to_the_host_with_a_warning(last, options, words):
    model, x = classifier(last, **options)
    (problem,) = core.check(model, "finn", x[:1], rehearse=False).problems
    assert words in problem.message
    artifact = core.export(model, "finn", x[:1], verify=False)
    assert "TopK" not in operators(artifact.model)
    assert torch.equal(artifact.run(x), model(x))


def test_integer_output_gives_the_sums_and_says_how_to_scale_them():
    model, x = classifier(lambda y: y)
    artifact = core.export(model, "finn", x[:1], integer_output=True)
    (facts,) = (json.loads(each.value) for each in artifact.model.metadata_props if "integer_output" in each.key)
    (sums,) = run_qonnx(artifact.model, x)
    np.testing.assert_array_equal(sums, x.round().clamp(-2, 1) @ model[0].quant_weight().codes().float().T)
    np.testing.assert_array_equal(sums.numpy() * facts["scale"] + facts["offset"], model(x).detach())
    assert torch.equal(artifact.run(x), model(x))


def test_integer_output_refuses_a_float_ending():
    model, x = classifier(lambda y: y.softmax(1))
    with pytest.raises(core.UnsupportedError, match="gives floats"):
        core.export(model, "finn", x[:1], integer_output=True)
