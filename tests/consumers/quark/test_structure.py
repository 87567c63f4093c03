"""`dpuv2`'s Q/DQ files against those that amd-quark's XINT8 configuration writes for the same float networks."""

import copy
import functools
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from dpu_networks import attributes, every_layer, ready
from dpu_qdq import rounding_half_up, run_as_written
from float_networks import settled
from models import Lambda, Parallel, fixed, images
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader
from onnxruntime.quantization.onnx_model import ONNXModel
from runtime import initializers
from torch import nn

import core
from core.nn import QuantConv2d, QuantIdentity
from core_plugin_dpuv2 import DPUAvgPool2d, DPUv2Manager, simulate

with warnings.catch_warnings(action="ignore"):
    from quark.onnx import XINT8_QCONFIG, ModelQuantizer
    from quark.onnx.postprocess.refinement.refine import adjust_quantize_info

pytestmark = pytest.mark.filterwarnings("ignore")


def u_net():
    def forward(m, x):
        skip = m.first(x).relu()
        low = F.interpolate(m.low(F.max_pool2d(skip, 2)).relu(), scale_factor=2)
        return m.last(torch.cat([skip, low], 1))

    layers = {"first": nn.Conv2d(3, 4, 3, padding=1), "low": nn.Conv2d(4, 4, 3, padding=1), "last": nn.Conv2d(8, 2, 1)}
    return settled(Lambda(forward, **layers))


def pools():
    return settled(nn.Sequential(nn.Conv2d(3, 2, 1), Parallel(nn.AvgPool2d(side) for side in range(2, 9))))


class Samples(CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter({"x": each[None].numpy()} for each in x)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module", params=[every_layer, u_net, pools])
def files(request, tmp_path_factory):
    """Our artifact, amd-quark's file, and inputs."""
    torch.manual_seed(0)
    model, x = request.param(), torch.randn(16, 3, 12, 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("quark"))  # it leaves a report in the working directory
        torch.onnx.export(model, (x[:1],), "float.onnx", input_names=["x"], opset_version=17, dynamo=False)
        ModelQuantizer(copy.deepcopy(XINT8_QCONFIG)).quantize_model("float.onnx", "quark.onnx", Samples(x))
        theirs = onnx.load("quark.onnx")
    return core.export(ready(model, x, check=False), "dpuv2", x[:1], form="qdq"), theirs, x


def options(node):
    """Its attributes, without those that are at their defaults or change nothing."""
    declared = onnx.defs.get_schema(node.op_type, 17, node.domain).attributes
    defaults = {name: helper.get_attribute_value(each.default_value) for name, each in declared.items()}
    given = {name: value for name, value in attributes(node).items() if value != defaults[name]}
    if not any(given.get("pads", [])):
        given.pop("count_include_pad", None)
    return sorted(given.items())


def structure(file):
    """Each node with all that leads to it. Names, the scales' exponents and the weights' codes are left out."""
    stored = initializers(file)
    nodes = {node.output[0]: node for node in file.graph.node}
    stored |= {name: numpy_helper.to_array(x.attribute[0].t) for name, x in nodes.items() if x.op_type == "Constant"}

    def operand(node, index):
        name = node.input[index]
        if name not in stored:
            return hash(described(name)) if name in nodes else bool(name)
        x = stored[name]
        if node.op_type.endswith("Linear") and index < 2:
            return x.dtype.name, x.shape, np.frexp(x)[0].item() if index else None
        return x.dtype.name, x.shape, x.tolist() if node.op_type != "Reshape" else None

    @functools.cache
    def described(name):
        node = nodes[name]
        return f"{node.op_type} {options(node)} {[operand(node, index) for index in range(len(node.input))]}"

    outputs = [described(value.name) for value in file.graph.output]
    return sorted(described(name) for name in nodes.keys() - stored.keys()), outputs


def test_the_graphs_are_the_same(files):
    artifact, theirs, _ = files
    assert structure(artifact.model) == structure(theirs)
    assert artifact.model.ir_version == theirs.ir_version
    versions = [[each.version for each in file.opset_import if not each.domain] for file in (artifact.model, theirs)]
    assert versions == [[17], [17]]


def test_the_simulator_runs_quarks_file(files):
    _, theirs, x = files
    found = simulate(theirs, x)
    for value, expected in zip(theirs.graph.output, run_as_written(rounding_half_up(theirs), x), strict=True):
        np.testing.assert_array_equal(found[value.name], expected)


def is_moved(file):
    """Whether amd-quark changes a scale to meet the limits of AMD's compiler."""
    adjusted = adjust_quantize_info(ONNXModel(copy.deepcopy(file)))
    before, after = initializers(file), initializers(adjusted.model)
    return any(not np.array_equal(x, after[name]) for name, x in before.items())


def test_quark_moves_a_position_only_after_a_warning(files):
    artifact = files[0]
    assert is_moved(artifact.model) == any("amd-quark" in each.message for each in artifact.report.problems)


@pytest.mark.parametrize(("pool", "weight", "total"), [(4, 7, 11), (5, 7, 11), (4, 8, 11), (4, 7, 12)])
def test_the_warnings_begin_at_quarks_limits(pool, weight, total):
    def at(position):
        return fixed(2.0**-position, signed=True, rounding="half_up")

    conv = QuantConv2d(2, 2, 1, weight_quant=fixed(2.0**-weight), bias_quant=fixed(16.0), output_quant=at(-1))
    parts = {"conv": conv, "pool": DPUAvgPool2d(2, output_quant=at(pool)), "q": QuantIdentity(at(total))}
    model = nn.Sequential(QuantIdentity(at(4)), Lambda(lambda m, x: (m.pool(x), m.conv(x), m.q(x + x)), **parts))
    DPUv2Manager.constrain(model, images(1))
    artifact = core.export(model.eval(), "dpuv2", images(1), form="qdq")
    assert is_moved(artifact.model) == bool(artifact.report.problems) == ((pool, weight, total) != (4, 7, 11))
