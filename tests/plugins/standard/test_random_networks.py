"""Seeded random networks, in a default ONNX Runtime session, on inputs that the export has not seen."""

import os

import pytest
import torch
from random_networks import random_network
from runtime import integer_kernels, operators, optimized_operators, run_file
from torch import nn

import core

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*float noise decides")

COUNT = int(os.environ.get("RANDOM_NETWORKS", 6))


def export(seed, **options):
    model, draw = random_network(seed, **options)
    artifact = core.export(model, "standard", form="qoperator" if seed % 4 == 3 else "qdq")
    return model, artifact, draw(300)


def matrix_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear)]


def assert_each_layer_is_an_integer_kernel_or_warned_of(model, artifact):
    warned = {problem.layer for problem in artifact.report.problems if "kernel" in problem.message}
    convolutions = [name for name in warned if not isinstance(model.get_submodule(name), nn.Linear)]
    total = len(matrix_layers(model))
    # A linear layer with a float bias is warned of, though its product is still an integer one.
    assert total - len(warned) <= integer_kernels(artifact.model) <= total - len(convolutions)


@pytest.mark.parametrize("seed", range(COUNT))
def test_power_of_two_networks_are_exact(seed):
    model, artifact, x = export(seed, exact=True)
    assert artifact.verification.exact
    assert torch.equal(run_file(artifact.model, x)[0], model(x))
    assert_each_layer_is_an_integer_kernel_or_warned_of(model, artifact)


@pytest.mark.parametrize("seed", range(100, 100 + COUNT))
def test_other_networks_differ_by_float_noise_alone(seed):
    model, artifact, x = export(seed, exact=False)
    core.verify(model, artifact, [x])
    found, expected = run_file(artifact.model, x)[0], model(x)
    assert (found - expected).abs().median() <= 1e-5 * expected.abs().max()
    assert_each_layer_is_an_integer_kernel_or_warned_of(model, artifact)


@pytest.mark.parametrize("seed", range(200, 200 + COUNT))
def test_fully_quantized_layers_are_integer_kernels(seed):
    model, artifact, x = export(seed, exact=seed % 3 > 0, fusable=True)
    assert [problem for problem in artifact.report.problems if "kernel" in problem.message] == []
    assert integer_kernels(artifact.model) == len(matrix_layers(model))
    assert not {"Gemm", "FusedGemm", "MatMul"} & set(optimized_operators(artifact.model))
    assert ("Gemm" in operators(artifact.model)) == (seed % 4 != 3)
    if seed % 3:
        assert torch.equal(run_file(artifact.model, x)[0], model(x))
