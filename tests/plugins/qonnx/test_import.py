"""Whole networks through `import_model`, against qonnx's executor."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import qonnx
import torch
from dataflow_networks import random_network
from models import calibrated, cnn, images, round_trip
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.util.to_channels_last import to_channels_last
from qonnx_files import Graph, executed, keras_cnn, sixteenths
from torch.testing import assert_close

import core
from core import nn as qnn
from core_plugin_qonnx import import_model

SHIPPED = Path(next(iter(qonnx.__path__))) / "data/onnx"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model of ours, and its file."""
    torch.manual_seed(0)
    model, path = calibrated(cnn(), images()), tmp_path_factory.mktemp("import") / "cnn.onnx"
    core.export(model, "qonnx", images(), path, verify=False)
    return model, path


@pytest.mark.parametrize("name", ["subpixel", "nn_resize"])
def test_the_super_resolution_networks_that_ship_with_qonnx(name):
    path = SHIPPED / f"bsd300x3-espcn/{name}/quant_model.onnx"
    x = torch.tensor(onnx.numpy_helper.to_array(onnx.load_tensor(SHIPPED / "bsd300x3-espcn/test_data/input_0.pb")))
    model = import_model(path)
    assert sum(isinstance(each, qnn.QuantConv2d) and each.weight_quant is not None for each in model.children()) == 4
    with torch.no_grad():
        steps = ((model(x) - executed(path, x)[0]) * 255).abs()
    # The order of a float sum decides a value that lies on the border between two codes.
    assert (steps > 0.01).float().mean() < 0.005
    assert steps.max() < 8


def test_the_fp8_layer_that_ships_with_qonnx():
    x, expected = (np.load(SHIPPED / f"floatquant_exec/test_data/{name}.npy") for name in ("input", "output"))
    model = import_model(SHIPPED / "floatquant_exec/qonnx_act_weight_fp8.onnx")
    y = model(torch.tensor(x))
    assert_close(y, torch.tensor(expected))
    y.sum().backward()
    assert [parameter.grad.any() for parameter in model.parameters()] == [True, True]


@pytest.mark.parametrize("name", ["eltwise_chanlast_testcase.onnx", "mnist-conv/model.onnx", "matmul_update/sdp.onnx"])
def test_the_other_files_that_ship_with_qonnx(name):
    model = import_model(SHIPPED / name)
    inputs = [torch.randint(4, (2 * shape[0], *shape[1:])).float() for shape in model.input_shapes]
    assert_close(model(*inputs), executed(SHIPPED / name, *inputs)[0], rtol=1e-4, atol=1e-4)


def test_the_layers_have_the_files_weights_and_scales(original):
    source, model = original[0], import_model(original[1])
    assert [type(layer) for layer in model.children()] == [type(source[place]) for place in (0, 1, 2, 4)]
    assert not model.training
    for ours, theirs in ((model.conv1, source.conv), (model.linear1, source.head)):
        for tensor in ("quant_weight", "quant_bias"):
            found, expected = getattr(ours, tensor)(), getattr(theirs, tensor)()
            assert torch.equal(found.codes(), expected.codes())
            assert (found.scale.item(), found.bit_width) == (expected.scale.item(), expected.bit_width)
    for count in (0, 1, 7):
        x = images(count)
        assert torch.equal(model(x), source(x))


@pytest.mark.parametrize(("target", "seed"), [("qonnx", 8), ("hls4ml", 14)])
def test_our_own_files_come_back(target, seed, tmp_path):
    source, x = random_network(seed, fixed_point=target == "hls4ml")
    core.export(source, target, x, tmp_path / "a.onnx", verify=False)
    assert torch.equal(import_model(tmp_path / "a.onnx")(x), source(x))


def test_it_trains_pickles_and_reloads(original):
    model, x, labels = import_model(original[1]).train(), images(32), torch.arange(32) % 5
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert all(parameter.grad.any() for parameter in model.parameters())
    fresh = import_model(original[1])
    fresh.load_state_dict(model.state_dict())
    for twin in (fresh, round_trip(model)):
        assert torch.equal(twin.eval()(x), model.eval()(x))


@pytest.mark.parametrize("target", ["standard", "qonnx", "finn", "hls4ml"])
def test_a_keras_network_exports_to_our_targets(target, tmp_path):
    path, x = keras_cnn(tmp_path / "a.onnx"), sixteenths(4, 6, 6, 2)
    model, turned = import_model(path, channels_first=True), x.permute(0, 3, 1, 2).contiguous()
    assert torch.equal(core.export(model, target, turned).run(turned), executed(path, x)[0])


def test_a_keras_network_keeps_its_layout_by_default(tmp_path):
    path, x = keras_cnn(tmp_path / "a.onnx"), sixteenths(4, 6, 6, 2)
    model = import_model(path)
    assert [name for name, _ in model.named_children()] == ["quant1", "conv1", "relu1", "maxpool1", "linear1"]
    assert torch.equal(model(x), executed(path, x)[0])


def test_qonnxs_channels_last_operators(original, tmp_path):
    path, x = tmp_path / "last.onnx", images()
    to_channels_last(str(original[1]), make_input_channels_last=True, out_file=str(path))
    assert "qonnx.custom_op.channels_last" in {node.domain for node in ModelWrapper(str(path)).graph.node}
    assert torch.equal(import_model(path, channels_first=True)(x), original[0](x))


def test_a_weight_with_two_readers_stays_one_parameter(tmp_path):
    g = Graph((1, 4))
    weight = g.weight(4, 4)
    model = import_model(g.save(tmp_path / "a.onnx", g.MatMul(g.Relu(g.MatMul("x", weight)), weight)))
    assert len(list(model.parameters())) == 1


def test_the_callers_modes_and_random_stream_do_not_matter(original):
    state = torch.get_rng_state()
    with torch.inference_mode():
        model = import_model(original[1])
    assert torch.equal(torch.get_rng_state(), state)
    model(images()).sum().backward()
