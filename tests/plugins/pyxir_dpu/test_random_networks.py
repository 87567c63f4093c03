import os

import pytest
import torch
from dpu_networks import exported, random_network, ready


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_NETWORKS", "6"))))
def test_the_simulator_equals_the_model_after_calibration_and_training(seed):
    target = "dpuv2" if seed % 3 else "dpuv1"
    model, x = random_network(seed, target)
    result = ready(model, x, target)
    assert result(x).std(0).max() > 0
    if seed % 2:
        optimizer = torch.optim.Adam(result.train().parameters(), 0.2)
        for _ in range(5):
            optimizer.zero_grad()
            y = result(x)
            (y - torch.randn_like(y)).square().mean().backward()
            optimizer.step()
    exported(result.eval(), x, target)
