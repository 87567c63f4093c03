"""Runs exported files on an emulated x86 CPU with AVX2 and no VNNI, where uint8 x int8 kernels saturate.

It needs `qemu-x86_64`, from Debian's qemu-user, and an x86-64 Python.
"""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from float_networks import Mobile
from models import calibrated, saturating_network
from random_networks import random_network
from torch import nn

import core

RUN = """
import sys, numpy, onnxruntime
x = numpy.load(sys.argv[2])
numpy.save(sys.argv[2], onnxruntime.InferenceSession(sys.argv[1]).run(None, {"input": x})[0])
"""


def run_emulated(model, x, folder):
    onnx.save(model, folder / "net.onnx")
    np.save(folder / "data.npy", x.numpy())
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN, folder / "net.onnx", folder / "data.npy"]
    subprocess.run(command, check=True, capture_output=True)
    return torch.from_numpy(np.load(folder / "data.npy"))


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("largest", [64, 127])
def test_full_range_codes(largest, form, tmp_path):
    model, x = saturating_network(largest, signed=False)
    assert torch.equal(run_emulated(core.export(model, "standard", x, form=form).model, x, tmp_path), model(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(300, 304))
def test_random_networks(seed, tmp_path):
    model, draw = random_network(seed, exact=True, fusable=True)
    x = draw(50)
    assert torch.equal(run_emulated(core.export(model, "standard").model, x, tmp_path), model(x))


def test_the_same_weights_as_int8_do_saturate(tmp_path):
    model, x = saturating_network(127, signed=False)
    file = core.export(model, "standard", x).model
    for tensor in file.graph.initializer:
        if tensor.name.endswith(("weight.codes", "weight.zero_point")):
            signed = (onnx.numpy_helper.to_array(tensor).astype(np.int16) - 128).astype(np.int8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(signed), tensor.name))
    del file.graph.value_info[:]
    assert not torch.equal(run_emulated(file, x, tmp_path), model(x))


def test_a_quantized_network_with_float_scales_and_int8_weights(tmp_path):
    network, x = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), Mobile()).eval(), torch.randn(100, 3, 12, 12)
    model = calibrated(core.quantize(network, "standard", x[:1]), 0.5 * x)  # so that many codes are the largest
    file = core.export(model, "standard").model
    assert {each.data_type for each in file.graph.initializer if "weight.codes" in each.name} == {onnx.TensorProto.INT8}
    assert torch.equal(run_emulated(file, x, tmp_path), model(x))


@pytest.mark.parametrize(
    "convolution", [(5, 16, 3), (6, 16, 3, 1, 0, 1, 2), (4, 8, 3, 1, 0, 1, 4), (16, 16, 1)], ids=str
)
def test_weights_at_the_limit_on_the_largest_inputs(convolution, tmp_path):
    network, x = nn.Sequential(nn.Conv2d(*convolution)).eval(), torch.randn(8, convolution[0], 8, 8).sign()
    network[0].weight.data.sign_().mul_(1 + torch.rand_like(network[0].weight))
    model = calibrated(core.quantize(network, "standard", x[:1]), x)
    assert torch.equal(run_emulated(core.export(model, "standard").model, x, tmp_path), model(x))
