"""What ONNX's rounding of ties does to a trained network. With `-s` it prints the manual's figures."""

import torch
import torch.nn.functional as F
from dpu_networks import ready
from dpu_qdq import rounding_half_up, run_as_written
from float_networks import Block
from runtime import initializers, run_file
from sklearn.datasets import load_digits
from torch import nn

import core


def trained(x, labels):
    stem = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    blocks = Block(16, 16), nn.MaxPool2d(2), Block(16, 16)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in torch.randint(len(x), (300, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def test_ties_move_outputs_by_a_few_steps_and_nothing_else_does():
    digits = load_digits()
    x, labels = torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)
    model = ready(trained(x[:1000], labels[:1000]), x[:1000])
    x, labels = x[1000:], labels[1000:]
    artifact = core.export(model, "dpuv2", x[:1], form="qdq")
    file, expected = artifact.model, model(x).detach()
    step = initializers(file)[file.graph.node[-1].input[1]].item()
    runs = {
        "simulator": artifact.run(x),
        "rounding half up": run_as_written(rounding_half_up(file), x)[0],
        "as written": run_as_written(file, x)[0],
        "optimized": torch.cat([torch.as_tensor(run_file(file, each)[0]) for each in x.split(1)]),
    }
    steps = {name: (y - expected).abs() / step for name, y in runs.items()}
    for name, y in runs.items():
        changed, right = ((y.argmax(1) != expected.argmax(1)).sum(), (y.argmax(1) == labels).sum())
        differ = f"{steps[name].bool().float().mean():.1%} differ, by up to {steps[name].max():g} steps"
        print(f"{name}: {differ}; {changed} labels change; {right} of {len(x)} are right")
    assert steps["simulator"].max() == steps["rounding half up"].max() == 0
    assert 0 < steps["as written"].max() <= 16
    assert (runs["as written"].argmax(1) == expected.argmax(1)).float().mean() > 0.97
