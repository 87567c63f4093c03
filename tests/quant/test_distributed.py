"""Two gloo processes on the loopback interface."""

import os
import subprocess
import sys

import pytest
import torch
import two_ranks
from two_ranks import batch, network

import core

SCALES = ["0.act_quant.scale", "0.act_quant.zero_point", "2.act_quant.scale", "3.1.act_quant.scale"]


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def calibrated_on(batches, state=None):
    model = network()
    model.load_state_dict(state or model.state_dict())
    core.calibrate(model, batches, progress=False)
    return model.state_dict()


@pytest.mark.long
def test_every_rank_holds_the_scales_of_all_the_data(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen([sys.executable, two_ranks.__file__, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [each.wait(400) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for key in (key for key in second if isinstance(key, tuple) and key[1] != "optimize"):
        assert_equal(first[key], second[key])

    alone = [network(), network()]
    for rank, model in enumerate(alone):
        model(batch(rank))
    mean = sum(model[0].act_quant.scale for model in alone) / 2
    for name in ("ddp", "fsdp"):
        torch.testing.assert_close(first[name, "first step"][SCALES[0]], mean)
        trained = first[name, "trained"]
        assert trained["2.act_quant.steps"] == 3
        assert trained["2.act_quant.growth"] != 0
        assert_equal(first[name, "reloaded"], trained)
        assert_equal(first[name, "calibrated"], dict(calibrated_on([batch(0), batch(1)], trained)))
        model = network()
        model.load_state_dict(trained)
        assert_equal(model.eval()(batch(0)), first[name, "output"])
    torch.testing.assert_close(first["fsdp", "trained"], first["ddp", "trained"])
    artifact = core.export(model, "standard", batch(0))
    torch.testing.assert_close(artifact.run(batch(0)), first["fsdp", "output"])

    assert_equal(first["plain", "calibrated"], dict(calibrated_on([batch(0), batch(1)])))
    assert_equal(first["alone"], dict(calibrated_on([batch(0)])))
    assert all(first["alone"][key] != first["plain", "calibrated"][key] for key in SCALES)
    assert "failed on another rank" in first["nan"]
    assert "NaN" in second["nan"]
    assert_equal(first["plain", "after nan"], first["plain", "calibrated"])
    assert "before wrapping" in first["ddp", "optimize"]
    assert all("sharded by FSDP" in message for message in (first["fsdp", "optimize"], first["export"]))
