"""A random float network is refused with a remedy, or its file equals it on inputs that verification never saw.

With `RANDOM_NETWORKS=300 pytest -rA`, each test prints which it was.
"""

import os
import warnings

import pytest
import torch
from masked_networks import Network
from runtime import run_file

import core

COUNT = int(os.environ.get("RANDOM_NETWORKS", 6))


def exported(network, seed):
    example = network.inputs(1 + seed % 3, padded=False)
    quantized = core.quantize(network, "standard", example)
    core.calibrate(quantized, [network.inputs(len(example[0]), padded=False) for _ in range(8)], progress=False)
    return quantized, core.export(quantized, "standard", example), len(example[0])


@pytest.mark.parametrize("seed", range(COUNT))
@torch.no_grad()
def test_refused_or_equal(seed):
    network = Network(seed).eval()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            model, artifact, size = exported(network, seed)
        except core.CoreError as error:
            print(f"outcome: refused, {type(error).__name__}: {error}")
            model, remedy = None, error.remedy
    if model is None:
        assert remedy
        return
    is_fixed = any("only the example's batch size" in str(each.message) for each in said)
    for count, spread in ((1, 1.0), (5, 1e-3), (7, 30.0), (64, 1.0), (9, 1e3)):
        inputs = network.inputs(size if is_fixed else count, spread)
        found, wanted = run_file(artifact.model, *inputs), model(*inputs)
        assert torch.allclose(wanted[1], network(*inputs)[1], 1e-5, 1e-6, equal_nan=True)
        for theirs, ours in zip(found, wanted, strict=True):
            assert torch.equal(theirs.isfinite(), ours.isfinite()), network.steps
            is_off = (theirs - ours).abs() > 1e-4 * ours.nan_to_num(0.0, 0.0, 0.0).abs().max() + 1e-6
            # Float noise may move a code at the quantizer, and so change that token's outputs.
            assert is_off.any(-1).sum() <= 1 + is_off[..., 0].numel() // 100, (network.steps, count, spread)
    print(f"outcome: equal{', at a fixed batch size' * is_fixed}")
