"""Run where no plugin is installed: the core trains, and `export` says how to get a target."""

import torch

import core
from core.nn import QuantLinear
from core.quant import Int

torch.manual_seed(0)
layer, x = QuantLinear(4, 1, weight_quant=Int(4), input_quant=Int(8)), torch.randn(64, 4)
optimizer, losses = torch.optim.SGD(layer.parameters(), 0.05), []
for _ in range(100):
    optimizer.zero_grad()
    loss = (layer(x) - x[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10, losses
assert core.targets() == {}
try:
    core.export(layer, target="standard")
except core.PluginError as error:
    message = str(error)
assert "No target is installed" in message
assert "pip install" in message
print(f"The core trains alone, and says:\n{message}")
