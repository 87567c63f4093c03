"""The dialect, and the faults that other files of it had."""

import io

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from dpu_networks import assert_legal, attributes, classifier, exported, operators, positions, ready
from models import Lambda, images, snapshot
from torch import nn

import core
import core_plugin_dpuv1
import core_plugin_dpuv2
from core_plugin_dpuv1 import DPUv1Manager, export_dpuv1_onnx, jit_trace_dpuv1
from core_plugin_dpuv2 import DPUv2Manager, export_dpuv2_onnx, simulate


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    x = images(32)
    return ready(classifier(), x), x


@pytest.fixture(scope="module")
def v2(network):
    return exported(*network)


def test_v2_pads_in_nodes_of_their_own(v2):
    assert " ".join(operators(v2)) == (
        "Pad Conv Relu Pad MaxPool Pad Conv Relu Pad Conv Add Relu Conv Relu Pad Conv Relu Concat Pad AveragePool "
        "GlobalAveragePool Flatten Gemm"
    )
    pad, conv = map(attributes, v2.model.graph.node[:2])
    assert (pad["pads"], conv["auto_pad"]) == ([0, 0, 1, 1, 0, 0, 1, 1], b"VALID")
    assert [node.op_type for node in v2.model.graph.node if node.domain != "pyxir"] == ["Flatten"]
    assert [(problem.layer, "CPU" in problem.message) for problem in v2.report.problems] == [("fc", True)]


def test_v1_has_pads(network, tmp_path):
    model, x = network
    artifact = export_dpuv1_onnx(model, (1, 2, 6, 6), tmp_path / "net.onnx")
    file = onnx.load(tmp_path / "net.onnx")
    assert_legal(file)
    padded = [node.op_type for node in file.graph.node if attributes(node).get("pads") == [1] * 4]
    assert padded == ["Conv", "MaxPool", "Conv", "Conv", "Conv", "AveragePool"]
    assert "Pad" not in operators(artifact)
    assert "unconfirmed" in artifact.verification.executor
    assert np.array_equal(simulate(tmp_path / "net.onnx", x)["output"], model(x).detach())


def test_codes_are_the_values_times_two_to_the_position(network, v2):
    model, x = network
    before = snapshot(model)
    artifact = export_dpuv2_onnx(model, input_t=x[:1], weights="codes", keep_initializers_as_inputs=True)
    assert snapshot(model) == before
    assert artifact.verification.exact
    codes, values = ({t.name: onnx.numpy_helper.to_array(t) for t in a.model.graph.initializer} for a in (artifact, v2))
    for node in (node for node in artifact.model.graph.node if node.op_type in ("Conv", "Gemm")):
        for name, kind in zip(node.input[1:], ("weights", "biases"), strict=False):
            assert codes[name].dtype == (np.int32 if node.op_type == "Conv" else np.float32)
            assert np.array_equal(codes[name] * 2.0 ** -positions(node, kind)[0], values[name])
    with pytest.raises(core.ConfigError, match='"values" or "codes"'):
        core.export(model, "dpuv2", weights="int")


def test_the_same_model_gives_the_same_bytes(network, v2):
    assert core.export(network[0], "dpuv2", verify=False).model.SerializeToString() == v2.model.SerializeToString()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_torchscript_gives_the_outputs_after_save_and_load():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.LeakyReLU(0.1), classifier()).eval(), images(32)
    result, file = ready(model, x, "dpuv1"), io.BytesIO()
    torch.jit.save(jit_trace_dpuv1(result, x[:1]), file)
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), result(x))


@pytest.mark.parametrize("target", ["dpuv1", "dpuv2"])
def test_padding_never_wins_a_max_pool(target):
    layers = {"signed": nn.Conv2d(2, 3, 1), "rectified": nn.Conv2d(3, 3, 1)}
    layers["signed"].bias.data -= 5

    def forward(m, x):
        y = F.max_pool2d(m.signed(x), 3, 2, 1)
        return y, F.max_pool2d(m.rectified(y).relu(), (3, 2), 2, (1, 0), ceil_mode=True)

    x = images(16)
    result = ready(Lambda(forward, **layers), x, target)
    assert result(x)[0].max() < 0
    assert operators(exported(result, x, target)) == ["Conv", "MaxPool", "Conv", "Relu", "Pad", "MaxPool"]


def test_only_a_window_that_is_the_whole_input_is_global():
    def forward(m, x):
        y = m.conv(x)
        return F.avg_pool2d(y, 5), F.avg_pool2d(y, 6), F.adaptive_avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, 6)

    x = images(16)
    artifact = exported(ready(Lambda(forward, conv=nn.Conv2d(2, 3, 1)), x), x)
    assert operators(artifact) == ["Conv", "AveragePool", "GlobalAveragePool", "AveragePool"]


def test_relu6_keeps_its_cap_on_the_cpu_and_a_split_is_announced():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU6(), nn.Conv2d(3, 3, 1), nn.Hardtanh(-0.3, 0.7)),
        images(32) * 20,
    )
    result = ready(model, x)
    with pytest.warns(UserWarning, match=r"^1: it runs on the CPU.*splits the DPU region"):
        artifact = exported(result, x)
    assert [(node.domain, node.op_type) for node in artifact.model.graph.node] == [("pyxir", "Conv"), ("", "Clip")] * 2
    assert simulate(artifact.model, x)["1/output"].max() == 6
    assert [(each.layer, "splits" in each.message) for each in artifact.report.problems] == [("1", True), ("3", False)]


def test_leaky_relu_is_written_as_pyxir_wants_it_and_computed_as_the_dpu_does():
    conv, x = nn.Conv2d(1, 1, 1, bias=False), torch.arange(-128.0, 128).view(-1, 1, 1, 1)
    conv.weight.data.fill_(1)
    result = ready(nn.Sequential(conv, nn.LeakyReLU(0.1)), x)
    artifact = exported(result, x)
    assert attributes(artifact.model.graph.node[1])["alpha"] == pytest.approx(0.1)
    assert "unrounded" not in attributes(artifact.model.graph.node[0])
    assert result(x).flatten().tolist() == [n if n >= 0 else (26 * n + 128) // 256 for n in range(-128, 128)]


def test_a_relu_is_the_first_reader_of_a_fork():
    def forward(m, x):
        y = m.a(x)
        return m.b(y) + y.relu()

    x = images(16)
    artifact = exported(ready(Lambda(forward, a=nn.Conv2d(2, 3, 1), b=nn.Conv2d(3, 3, 1)), x, "dpuv1"), x, "dpuv1")
    assert operators(artifact) == ["Conv", "Relu", "Conv", "Add"]


def test_named_inputs_and_outputs_and_what_the_cpu_does_between_and_after():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc, self.last = nn.Conv2d(2, 3, 3), nn.Linear(3, 8), nn.Linear(8, 4)

        def forward(self, image, *, other):
            y = (self.conv(image) + self.conv(other.tanh())).relu()
            scores = self.last(self.fc(y.mean((2, 3))).sigmoid())
            return {"scores": scores.log_softmax(1), "boxes": y.permute(0, 2, 3, 1).reshape(len(y), -1, 3)}

    given = {"image": torch.randn(16, 2, 12, 12), "other": torch.randn(16, 2, 12, 12)}
    result = core.quantize(Two(), "dpuv2", given)
    core.calibrate(result, [given], progress=False)
    artifact = core.export(result, "dpuv2")
    graph = artifact.model.graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["image", "other", "scores", "boxes"]
    assert_legal(artifact.model)
    torch.testing.assert_close(artifact.run(**given), result(**given))
    assert np.array_equal(simulate(artifact.model, *given.values())["boxes"], result(**given)["boxes"].detach())
    assert simulate(artifact.model, *[x[:0] for x in given.values()])["boxes"].shape == (0, 100, 3)
    assert [node.domain for node in graph.node if node.op_type == "GlobalAveragePool"] == [""]  # 10x10 is too large


def test_a_fault_in_a_handler_is_caught(network):
    class Doubling(core_plugin_dpuv2.DPUv2QuantEltwiseAddHandler):
        def symbolic_execution(self, input, other):
            self.quant["vai_quant_in"] = self.quant["vai_quant_in"][:2] * 2
            return super().symbolic_execution(input, input)

    class Faulty(DPUv2Manager):
        handlers = (*DPUv2Manager.handlers, Doubling)

    with pytest.raises(core.VerificationError, match=r"^block.relu_2: "):
        core.export(network[0], Faulty)


@pytest.mark.parametrize(("plugin", "manager"), [(core_plugin_dpuv1, DPUv1Manager), (core_plugin_dpuv2, DPUv2Manager)])
def test_the_plugins_offer_their_classes(plugin, manager):
    assert core.targets()[manager.name] is manager
    for kind in ("Conv2d", "ReLU", "EltwiseAdd", "AvgPool2d", "Linear", "MaxPool2d"):
        handler = getattr(plugin, f"{manager.__name__[:5]}Quant{kind}Handler")
        assert handler in manager.handlers
        assert handler.placeholder in manager.placeholders
