"""Run with a plugin's targets, where only that plugin was installed, from a folder of all the wheels."""

import importlib.util
import sys

import torch

import core

assert list(core.targets()) == sys.argv[1:]
assert importlib.util.find_spec("onnxruntime") is None

images = torch.randn(8, 2, 6, 6)
for target in core.targets():
    model = core.quantize(torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.ReLU()), target, images[:1])
    core.calibrate(model, [images], progress=False)
    assert core.export(model, target).verification.exact
