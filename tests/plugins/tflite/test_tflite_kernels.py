"""Each kernel's rule against its runtime: on all codes or pairs of codes, with seeded scales."""

import math
import random

import pytest
import torch
from models import Lambda
from tflite_files import TARGETS, mismatches
from torch import nn

import core
from core import nn as qnn
from core.backend import QuantProduct
from core.quant import Fixed, Int

pytestmark = pytest.mark.parametrize("target", TARGETS)
CODES = torch.arange(256.0)


def grid(rng, low, high):
    """Some scales are powers of two, which give many ties."""
    scale = float(torch.tensor(low * (high / low) ** rng.random()))
    scale = 2.0 ** round(math.log2(scale)) if rng.random() < 0.4 and low < high else scale
    zero_point = rng.choice([0, 128, 255, rng.randrange(256), rng.randrange(256)])
    return Int(8, symmetric=False, scale=Fixed(scale, zero_point=zero_point)), scale, zero_point


def entry(spec):
    return qnn.QuantIdentity(spec, return_quant_tensor=True)


def assert_exact(model, target, *inputs):
    example = tuple(x[:1] for x in inputs)
    core.targets()[target].constrain(model.eval(), example)
    assert mismatches(model, core.export(model, target, example, verify=False).model, target, *inputs) == 0


@pytest.mark.parametrize(
    "function",
    [
        *(nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.7, 1.3), nn.PReLU(init=0.3)),
        *(nn.LeakyReLU(0.2), nn.LeakyReLU(0.002), nn.PReLU(init=-0.5)),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()),
    ],
    ids=str,
)
def test_functions_on_all_codes(target, function):
    rng = random.Random(0)
    for _ in range(12):
        spec, scale, zero_point = grid(rng, 0.002, 0.5)
        is_bounded = isinstance(function, nn.Sigmoid | nn.Tanh | nn.Hardsigmoid)
        output = grid(rng, 0.002, 0.02) if is_bounded else grid(rng, scale / 20, scale * 400)
        model = nn.Sequential(entry(spec), qnn.QuantActivation(function, output[0]))
        assert_exact(model, target, (CODES[None] - zero_point) * scale)


@pytest.mark.parametrize("join", [qnn.QuantEltwiseAdd, QuantProduct])
def test_sums_and_products_on_all_pairs(target, join):
    rng = random.Random(0)
    for _ in range(16):
        (a, *left), (b, *right) = grid(rng, 0.01, 0.1), grid(rng, 1e-5, 0.1)
        usual = max(left[0], right[0]) if join is qnn.QuantEltwiseAdd else 100 * left[0] * right[0]
        layers = {"a": entry(a), "b": entry(b), "join": join(output_quant=grid(rng, usual / 4, usual * 8)[0])}
        pairs = torch.cartesian_prod(CODES, CODES).T
        inputs = [(codes[None] - zero) * scale for codes, (scale, zero) in zip(pairs, (left, right), strict=True)]
        assert_exact(Pair(**layers), target, *inputs)


class Pair(Lambda):
    def __init__(self, **layers):
        super().__init__(None, **layers)

    def forward(self, x, y):
        return self.join(self.a(x), self.b(y))


@pytest.mark.parametrize("classes", [2, 10, 511])
def test_softmax(target, classes):
    rng = random.Random(0)
    for _ in range(6):
        spec, scale, zero_point = grid(rng, 0.002, 2)
        probability = Int(8, signed=False, scale=Fixed(1 / 256))
        model = nn.Sequential(entry(spec), qnn.QuantActivation(nn.Softmax(-1), probability))
        assert_exact(model, target, (torch.randint(256, (1, 40_000 // classes, classes)) - zero_point) * scale)


@pytest.mark.parametrize("size", [(1, 2), (3, 4), (7, 7), (25, 5), (16, 16)])
def test_means(target, size):
    rng = random.Random(0)
    for _ in range(6):
        spec, scale, zero_point = grid(rng, 0.002, 0.5)
        step = scale * rng.choice([1, 2, 0.5, 0.6, 1 / 3, 0.4 + rng.random()])
        pool = qnn.QuantAdaptiveAvgPool2d(1, output_quant=grid(rng, step, step)[0])
        codes = (torch.randint(256, (1, 2000, 1, 1)) + torch.randint(-20, 20, (1, 2000, *size))).clamp(0, 255)
        assert_exact(nn.Sequential(entry(spec), pool), target, (codes - zero_point) * scale)


@pytest.mark.parametrize("align_corners", [False, True])
def test_bilinear_resizing(target, align_corners):
    rng = random.Random(0)
    for _ in range(12):
        spec, scale, zero_point = grid(rng, 0.002, 0.5)
        before, after = ((rng.randint(1, 20), rng.randint(2, 40)) for _ in range(2))
        resize = qnn.QuantUpsample(after, mode="bilinear", align_corners=align_corners, output_quant=spec)
        assert_exact(
            nn.Sequential(entry(spec), resize), target, (torch.randint(256, (1, 19, *before)) - zero_point) * scale
        )
