"""Every verb on an accelerator: a stand-in always, and a real one where torch has one."""

import functools
import json
import subprocess
import sys

import on_device
import pytest
import torch
from torch import nn

import core
from core import nn as qnn
from core.quant import Int

REAL = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


@pytest.mark.parametrize("device", ["standin", *REAL])
@pytest.mark.long
def test_every_verb_on_a_device(device, tmp_path):
    done = subprocess.run([sys.executable, on_device.__file__, device, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert len(errors) == len(on_device.JOBS)
    assert not any(errors.values()), "\n".join(f"{job}: {error}" for job, error in errors.items() if error)


@pytest.mark.parametrize("device", ["cpu", *REAL[: torch.cuda.is_available()]])
def test_rounded_products_change_no_code(device, request):
    """TF32 on a GPU, and bfloat16 on a CPU that has it."""
    model = nn.Sequential(
        qnn.QuantConv2d(32, 32, 3, input_quant=Int(12), weight_quant=Int(12)),
        qnn.QuantReLU(Int(12)),
        nn.Flatten(),
        qnn.QuantLinear(32 * 36, 64, weight_quant=Int(12), output_quant=Int(12)),
    ).to(device)
    x = torch.randn(64, 32, 8, 8).to(device)
    core.calibrate(model.eval(), [x], progress=False)
    backends, seen = torch.backends, []
    switches = (
        (backends.cuda.matmul, backends.cudnn.conv)
        if device == "cuda"
        else (backends.mkldnn.matmul, backends.mkldnn.conv)
    )

    def run_with(setting):
        for each in switches:
            request.addfinalizer(functools.partial(setattr, each, "fp32_precision", each.fp32_precision))
            each.fp32_precision = setting
        return model(x)

    wanted, rounding = run_with("ieee"), "tf32" if device == "cuda" else "bf16"
    apply = model[3].apply_weight
    model[3].apply_weight = lambda *args: seen.append(switches[0].fp32_precision) or apply(*args)
    assert torch.equal(run_with(rounding), wanted)
    assert seen == ["ieee"]  # for a processor that cannot round
    assert [each.fp32_precision for each in switches] == [rounding] * 2


def test_a_switch_that_followed_the_general_one_still_does(request):
    request.addfinalizer(functools.partial(setattr, torch.backends, "fp32_precision", torch.backends.fp32_precision))
    torch.backends.fp32_precision = "tf32"
    qnn.QuantLinear(4, 4)(torch.randn(2, 4))
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
