"""Run in an environment into which only `core-plugin-dpuv2` was installed, from a folder of all the wheels."""

import importlib.util

import torch

import core

assert list(core.targets()) == ["dpuv2"]
assert importlib.util.find_spec("onnxruntime") is None

images = torch.randn(8, 2, 6, 6)
model = core.quantize(torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.ReLU()), "dpuv2", images[:1])
core.calibrate(model, [images], progress=False)
assert core.export(model, "dpuv2").verification.exact
