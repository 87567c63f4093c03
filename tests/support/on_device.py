"""`python on_device.py DEVICE FOLDER` takes models on a device through every verb, and prints each job's error as JSON.

DEVICE is `standin`, or a real one such as `cuda`.
"""

import contextlib
import copy
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch
from float_networks import Block, settled, smooth_images
from runtime import run_file
from token_networks import Transformer, sentences
from torch import nn

import core
from core import nn as qnn
from core.kernels import precision
from core.ptq import learned_rounding
from core.quant import MSE, MX, NVFP4, Binary, Fixed, Float, Int, IntBias, LearnedBits, Percentile

TABLES = {}  # tensors that no model holds


class NamesItsDevice(nn.Module):
    """With plain tensor attributes, `self.device`, and tensors made where the input or the weights are."""

    def __init__(self, device):
        super().__init__()
        self.device, self.mean, self.tables = device, torch.rand(1, 2, 1, 1).to(device), [torch.rand(4).to(device)]
        TABLES.setdefault(device.type, torch.rand(4).to(device))
        self.conv, self.fc = nn.Conv2d(2, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        x = self.conv(x.to(self.device) - self.mean).relu().mean((2, 3))
        x = (
            x * self.tables[0] * TABLES[self.device.type]
            + torch.arange(4, device=self.device)
            + torch.ones(4, device=x.device)
        )
        return self.fc(x + torch.ones(4).to(self.fc.weight.device))


def residual():
    return settled(nn.Sequential(Block(2, 2), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(8, 3)))


def assert_wholly_on(model, device):
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {device.type}


def train(model, x, steps=2):
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-3, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model.eval()


def assert_exports(model, target, x, folder):
    artifact = core.export(model, target, path=folder / "net.onnx")
    core.verify(model, artifact, [x])
    wanted = model(x).detach().cpu()
    found = run_file(folder / "net.onnx", x.cpu())[0] if target == "standard" else artifact.run(x)
    assert (found - wanted).abs().median() <= 1e-3 * wanted.abs().max()


def every_verb(model, device, folder, target="standard", **options):
    x = smooth_images(16)
    quantized = core.quantize(model.to(device), target, x[:1].to(device), **options)
    assert_wholly_on(quantized, device)
    assert core.check(quantized, target, rehearse=False).ok
    core.ptq.optimize(quantized, [x], progress=False)
    x = x.to(device)
    train(quantized, x)
    assert_wholly_on(quantized, device)
    assert core.summary(quantized, x[:1]).layers
    core.write_report(quantized, [x], folder / "report.html")
    core.save_integers(quantized, x[:1], folder / "integers.safetensors")
    torch.save({key: value.cpu() for key, value in quantized.state_dict().items()}, folder / "state.pt")
    twin = core.quantize(model, target, x[:1], **options).eval()
    core.load_checkpoint(twin, folder / "state.pt")
    assert torch.equal(twin(x).cpu(), quantized(x).cpu())
    assert_exports(quantized, target, x, folder)


def standard(device, folder):
    every_verb(residual(), device, folder, weight_bits=4)


def finn(device, folder):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    every_verb(settled(model), device, folder, "finn", weight_bits=2, act_bits=4)


def dpu(device, folder):
    every_verb(nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval(), device, folder, "dpuv2")


def own_attributes(device, folder):
    every_verb(NamesItsDevice(device).eval(), device, folder)


def own_code(device, folder):
    x = smooth_images(16).to(device)
    model = core.quantize_layers(NamesItsDevice(device).to(device), weight_quant=Int(4), input_quant=Int(8)).eval()
    assert_wholly_on(model, device)
    core.ptq.optimize(model, [x], progress=False)
    assert core.summary(model, x[:1]).layers
    core.write_report(model, [x], folder / "report.html")
    assert torch.allclose(core.graph.trace(model, x)(x).cpu(), model(x).cpu())
    assert_exports(model, "standard", x, folder)


def by_hand(device, folder):
    model = nn.Sequential(
        qnn.QuantIdentity(Int(8, symmetric=False, scale=Percentile(99.0)), return_quant_tensor=True),
        qnn.QuantConv2d(2, 4, 3, weight_quant=Int(LearnedBits(6), per_channel=True), bias_quant=IntBias()),
        qnn.QuantReLU(Int(4, scale=MSE()), return_quant_tensor=True),
        nn.Flatten(),
        qnn.QuantLinear(64, 4, weight_quant=Binary()),
        qnn.QuantScaleBias(4),
        qnn.HadamardClassifier(4, 3),
    )
    x, on_cpu = smooth_images(16), copy.deepcopy(model)
    train(model.to(device), x.to(device))
    assert torch.allclose(model(x.to(device)).cpu(), train(on_cpu, x)(x), atol=0.05)
    core.BitWidthLoss(model, x[:1].to(device)).weights().backward()
    core.calibrate(model, [x], progress=False)
    assert_exports(model, "standard", x.to(device), folder)


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.table = nn.LSTM(12, 8, batch_first=True), nn.Embedding(6, 8)
        self.attention, self.head = nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        y = self.rnn(x.transpose(1, 2).flatten(2))[0] + self.table(torch.arange(6, device=x.device))
        return self.head(self.attention(y, y, y)[0][:, -1])


def sequences(device, folder):
    every_verb(Rows().eval(), device, folder, recurrent=True, embedding_bits=8)


def formats(device, folder):
    every_verb(residual(), device, folder, weight_bits=4, group_size=2, act_bits=None)
    every_verb(residual(), device, folder, accumulator_bits=16)
    x = torch.randn(6, 40)
    for spec in (MX("e2m1"), NVFP4(), Float("e5m2", dynamic=True), Int(4, overflow="wrap", scale=Fixed(0.125))):
        layer = qnn.QuantIdentity(spec, return_quant_tensor=True)
        assert torch.equal(layer(x).codes(), layer.to(device)(x.to(device)).codes().cpu())


def after_training(device, folder):
    learned_rounding.STEPS = 3
    x, original = sentences(8).to(device), Transformer(branches=True).to(device)
    for model in (
        core.quantize_layers(original, weight_quant=Int(4, group_size=16)),
        core.quantize(Transformer(norm_first=False, depth=1).to(device), "standard", x[:2]),
    ):
        core.ptq.allocate_bits(model, [x[:2]], choices=[3, 4], max_size_bits=10**6, progress=False)
        core.ptq.optimize(model, [x], effort="high", progress=False)
        assert core.ptq.sensitivity(model, [x[:2]], progress=False)
        assert_wholly_on(model, device)


def as_the_default(device, folder):
    model = residual()
    with torch.device(device):
        every_verb(model, device, folder)


def cpu_model_under_the_default(device, folder):
    model, x = residual(), smooth_images(16)
    with torch.device(device):
        quantized = core.quantize(model, "standard", x[:1])
        assert_wholly_on(quantized, x.device)
        core.ptq.optimize(quantized, [x], progress=False)
        core.export(quantized, "standard")
        assert_wholly_on(core.quantize_layers(model, weight_quant=Int(4), input_quant=Int(8)), x.device)


def without_float64(device, folder):
    with contextlib.ExitStack() as undo:
        if device.type == "gpu":
            for table, entry in ((standin_device.LACKING, torch.float64), (precision.NO_FLOAT64, "gpu")):
                table.add(entry)
                undo.callback(table.remove, entry)
        standard(device, folder)
        by_hand(device, folder)


JOBS = (
    standard,
    finn,
    dpu,
    own_attributes,
    own_code,
    by_hand,
    sequences,
    formats,
    after_training,
    as_the_default,
    cpu_model_under_the_default,
    without_float64,
)

if __name__ == "__main__":
    if sys.argv[1] == "standin":
        import standin_device
    device = standin_device.DEVICE if sys.argv[1] == "standin" else torch.device(sys.argv[1])
    warnings.simplefilter("ignore")
    errors = {}
    for job in JOBS:
        torch.manual_seed(0)
        try:
            errors[job.__name__] = job(device, Path(sys.argv[2]))
        except Exception:
            errors[job.__name__] = traceback.format_exc()
    print(json.dumps(errors))
