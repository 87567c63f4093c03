"""Float models through `core.quantize` to each target's file."""

import pytest
import torch
import torch.nn.functional as F
from float_networks import Residual, settled
from models import Lambda, calibrated, images, sqnr, varying
from runtime import integer_kernels, run_file
from torch import nn

import core


def test_every_layer_is_an_integer_kernel_in_onnx_runtime():
    model, x = settled(Residual()), images(32)
    result = core.quantize(model, "standard", x[:1])
    core.ptq.optimize(result, [x], progress=False)
    artifact = core.export(result, "standard")
    assert artifact.report.problems == ()
    assert integer_kernels(artifact.model) == 9
    assert sqnr(varying(run_file(artifact.model, x)[0]), varying(model(x))) > 20


@pytest.mark.parametrize("target", ["finn", "qonnx", "hls4ml"])
def test_the_file_equals_the_model_after_further_training(target):
    x = images(8)
    result = core.quantize(settled(Residual()), target, x[:1], weight_bits=4, act_bits=4, check=False).train()
    optimizer = torch.optim.Adam(result.parameters(), 0.01)
    for _ in range(3):
        result(x).square().mean().backward()
        optimizer.step()
    artifact = core.export(result, target)
    assert artifact.verification.exact or target == "qonnx"


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.same = nn.Conv2d(2, 4, 2, padding="same")
        self.reflect = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect")
        self.fc = nn.Linear(4, 3)

    def forward(self, image, *, offset):
        x = F.max_pool2d(self.reflect(self.same(image).relu()).relu(), 3, 2, ceil_mode=True)
        x = F.avg_pool2d(x, 2, padding=1, count_include_pad=False)
        return {"logits": self.fc(x.mean((2, 3)) + offset), "maps": (x[:, :2], self.fc(offset * 50))}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_geometry_and_named_inputs_and_outputs():
    model, given = Awkward().eval(), {"image": images(16), "offset": torch.randn(16, 4) / 10}
    result = core.quantize(model, "standard", given, check=False)
    core.calibrate(result, [given], progress=False)
    file = core.export(result, "standard").model
    assert [x.name for x in (*file.graph.input, *file.graph.output)] == [
        "image",
        "offset",
        "logits",
        "maps_0",
        "maps_1",
    ]
    expected = model(**given)
    assert min(map(sqnr, run_file(file, *given.values()), (expected["logits"], *expected["maps"]))) > 28
    assert integer_kernels(file) == 4


def test_what_a_target_cannot_run_is_reported_by_layer():
    block = Lambda(lambda m, x: m.fc(F.layer_norm(x, (6,))), fc=nn.Linear(6, 6))
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Sigmoid(), block), torch.randn(4, 6)
    with pytest.raises(
        core.UnsupportedError, match=r"(?s)^1: hls4ml approximates.*Remedy: Use QuantReLU.*2.layer_norm: "
    ):
        core.quantize(model, "hls4ml", x)
    unchecked = calibrated(core.quantize(model, "hls4ml", x, check=False), x)
    assert {problem.layer for problem in core.check(unchecked, "hls4ml").problems} == {"1", "2.layer_norm"}


def test_split_tensors_keep_their_grid_and_a_transposed_convolution_takes_its_norm():
    def forward(m, x):
        kept, changed = m.stem(x).relu().chunk(2, 1)
        return m.head(m.norm(m.up(m.branch(changed).relu())).relu()), kept

    layers = {"stem": nn.Conv2d(2, 8, 1), "branch": nn.Conv2d(4, 4, 1), "head": nn.Conv2d(4, 1, 1)}
    model, x = settled(Lambda(forward, up=nn.ConvTranspose2d(4, 4, 2, 2), norm=nn.BatchNorm2d(4), **layers)), images(32)
    result = core.quantize(model, "standard", x)
    assert (type(result.up), hasattr(result.norm, "weight")) == (core.nn.QuantConvTranspose2d, False)
    core.ptq.optimize(result, [x], progress=False)
    assert integer_kernels(core.export(result, "standard").model) == 3
