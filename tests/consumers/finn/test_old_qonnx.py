"""Files in qonnx 0.4.0, which reads them as the qonnx of AMD's FINN 0.10 does. It runs in an environment of its own."""

import os
import subprocess

import numpy as np
import torch
from fpga_networks import network
from models import Parallel, fixed, images, po2
from torch import nn

import core
from core import nn as qnn
from core.quant import Trunc

EXECUTE = """
import importlib.metadata, pathlib, numpy
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model

assert importlib.metadata.version("qonnx") == "0.4.0"
for path in pathlib.Path().glob("*.onnx"):
    model = cleanup_model(ModelWrapper(str(path)))
    outputs = execute_onnx(model, {model.graph.input[0].name: numpy.load(path.with_suffix(".npy"))})
    numpy.savez(path.with_suffix(".npz"), *[outputs[value.name] for value in model.graph.output])
"""


def truncations():
    summed = qnn.QuantConv2d(2, 2, 3, bias=False, weight_quant=po2(3), return_quant_tensor=True)
    branches = [qnn.QuantAvgPool2d(kernel, output_quant=Trunc(3)) for kernel in (2, 3, (2, 3))]
    branches += [nn.Sequential(summed, qnn.TruncQuantAccumulator(5))]
    return nn.Sequential(qnn.QuantIdentity(fixed(0.25, 4), return_quant_tensor=True), Parallel(branches)), images()


def test_no_output_differs(tmp_path):
    cases = {(name, "finn"): network(name) for name in ("tfc", "vgg1d", "resnet", "unet", "yolo", "espcn_subpixel")}
    cases |= {("resnet", "qonnx"): cases["resnet", "finn"], ("truncations", "qonnx"): truncations()}
    for (name, target), (model, x) in cases.items():
        core.export(model.eval(), target, x[:1], tmp_path / f"{name}_{target}.onnx", verify=False)
        np.save(tmp_path / f"{name}_{target}.npy", x[:1])
    subprocess.run([os.environ["OLD_QONNX_PYTHON"], "-c", EXECUTE], cwd=tmp_path, check=True)
    for (name, target), (model, x) in cases.items():
        expected = [y] if isinstance(y := model(x[:1]), torch.Tensor) else y
        with np.load(tmp_path / f"{name}_{target}.npz") as outputs:
            for output, values in zip(outputs.values(), expected, strict=True):
                np.testing.assert_array_equal(output, getattr(values, "value", values).detach(), f"{name}, {target}")
