"""What ONNX targets share, through a target with operators of its own."""

import onnx
import pytest
import torch
from models import Lambda, fixed
from onnx import helper
from runtime import operators
from torch import nn

import core
from core.backend import placeholder
from core.backend.onnx import (
    Kernel1dApplHandler,
    Kernel2dApplHandler,
    NoOpHandler,
    ONNXBaseHandler,
    ONNXBaseManager,
    move_domain_attributes_into_domain,
)
from core.nn import QuantIdentity

X = torch.randn(3, 4)


@placeholder("acme::Snap", version=3)
def snap(x, scale, *, limits, mode="even", unused=None):
    assert mode == "even"
    return (x / scale).round().clamp(*limits) * scale


class SnapHandler(ONNXBaseHandler):
    handled_layer = QuantIdentity

    def prepare_for_export(self, site):
        self.grid = site.output_grid

    def symbolic_execution(self, x):
        return snap(x, self.grid.scale, limits=[self.grid.min_code, self.grid.max_code])


class SkipDropout(NoOpHandler):
    handled_layer = nn.Dropout


class Acme(ONNXBaseManager):
    name = "acme"
    handlers = (SnapHandler, SkipDropout)
    placeholders = (snap,)
    onnx_passes = ("extract_constant_to_initializer", "eliminate_unused_initializer")

    @classmethod
    def solve_keep_initializers_as_inputs(cls, export_kwargs):
        export_kwargs.setdefault("keep_initializers_as_inputs", True)


def network():
    return nn.Sequential(QuantIdentity(fixed(0.25, 4)), nn.Dropout(), nn.Linear(4, 4), QuantIdentity(fixed(0.25, 4)))


def test_a_placeholder_computes_outside_an_export():
    assert snap(torch.tensor([0.3, 9.0]), torch.tensor(0.25), limits=[-8, 7]).tolist() == [0.25, 1.75]


def test_placeholders_become_nodes_and_run_from_their_bodies(tmp_path):
    model = network().eval()
    artifact = Acme.export_onnx(model, (3, 4), tmp_path / "net.onnx")
    saved = onnx.load(tmp_path / "net.onnx")
    assert operators(saved) == {"Snap": 2, "Gemm": 1}
    assert {opset.domain: opset.version for opset in saved.opset_import} == {"": 18, "acme": 3}
    attributes = {each.name: helper.get_attribute_value(each) for each in saved.graph.node[0].attribute}
    assert attributes == {"limits": [-8, 7], "mode": b"even"}
    assert len(saved.graph.input) == 1 + len(saved.graph.initializer) == 5  # the equal scales are not merged
    assert saved.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert torch.equal(artifact.run(X), model(X))


def test_a_placeholder_that_was_not_registered_is_named():
    forgetful = type("Forgetful", (Acme,), {"placeholders": ()})
    with pytest.raises(core.VerificationError, match=r"(?s)nothing can run the node acme::Snap.*`placeholders`"):
        forgetful.export_onnx(network(), None, None, X)


def test_options_reach_the_exporter():
    options = {"opset_version": 21, "input_names": ["pixels"], "output_names": ["logits"]}
    model = Acme.export_onnx(network(), None, None, X, keep_initializers_as_inputs=False, **options).model
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["pixels", "logits"]
    assert {opset.domain: opset.version for opset in model.opset_import}[""] == 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 13}, "opset_version=18"),
        ({"opset_version": "18"}, "opset_version=18"),
        ({"dynamic_batch": "no"}, "True or False"),
        ({"opset": 18}, "Did you mean `opset_version`"),
        ({"dynamo": False}, "dynamo"),
        ({"dynamic_axes": {"input": {1: "width"}}}, "dynamic_batch"),
        ({"input_names": ["a", "b"]}, "up to 1"),
        ({"input_shape": X}, "input_t"),
    ],
)
def test_options_that_cannot_be_honoured_raise(options, message):
    with pytest.raises(core.ConfigError, match=message):
        Acme.export_onnx(network(), **{"input_t": X, **options})


def test_the_checker_runs_after_the_transforms_unless_it_is_off():
    class Breaking(Acme):
        model_transforms = (lambda model: model.graph.node[1].attribute.extend([helper.make_attribute("odd", 1)]),)

    with pytest.raises(core.UnsupportedError, match="checker rejects"):
        Breaking.export(network(), X, verify=False)
    assert Breaking.export(network(), X, verify=False, enable_onnx_checker=False).model.graph.node


def test_an_operator_that_onnx_lacks_is_found_before_training_and_named():
    model = nn.Sequential(QuantIdentity(), Lambda(lambda m, x: torch.special.bessel_j0(x)))
    (problem,) = core.check(model, Acme, X).problems
    assert (problem.layer, problem.severity) == ("1.special_bessel_j0", "error")


@pytest.mark.parametrize(
    ("helper", "layer", "expected"),
    [
        (Kernel1dApplHandler, nn.Conv1d(1, 1, 4, padding="same"), ([4], [1], [1], [1, 2])),
        (Kernel1dApplHandler, nn.MaxPool1d(3, padding=1), ([3], [3], [1], [1, 1])),
        (Kernel2dApplHandler, nn.Conv2d(1, 1, (3, 2), 2, (1, 0), (2, 1)), ([3, 2], [2, 2], [2, 1], [1, 0, 1, 0])),
        (
            Kernel2dApplHandler,
            nn.Conv2d(1, 1, 2, padding="same", dilation=(3, 1)),
            ([2, 2], [1, 1], [3, 1], [1, 0, 2, 1]),
        ),
        (Kernel2dApplHandler, nn.Conv2d(1, 1, 2, padding="valid"), ([2, 2], [1, 1], [1, 1], [0] * 4)),
        (Kernel2dApplHandler, nn.AvgPool2d(2), ([2, 2], [2, 2], [1, 1], [0] * 4)),
    ],
)
def test_kernel_helpers(helper, layer, expected):
    assert (helper.kernel_shape(layer), helper.stride(layer), helper.dilation(layer), helper.padding(layer)) == expected


def test_domain_attributes_move_into_the_domain():
    nodes = [helper.make_node("Relu", [a], [b], gain=2) for a, b in ("xy", "yz")]
    nodes[1].attribute.append(helper.make_attribute("domain", "acme"))
    model = move_domain_attributes_into_domain(helper.make_model(helper.make_graph(nodes, "g", [], [])))
    assert [(node.domain, [a.name for a in node.attribute]) for node in model.graph.node] == [
        ("", ["gain"]),
        ("acme", ["gain"]),
    ]
    assert [opset.domain for opset in model.opset_import] == ["", "acme"]
