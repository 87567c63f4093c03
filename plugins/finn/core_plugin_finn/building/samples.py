"""Inputs for FINN to verify a design on."""

import json

import numpy as np
import onnx
import torch
from torch import Tensor

from core import Artifact

_DRAWN = 3


def draw_inputs(artifact: Artifact) -> Tensor:
    """The example's first input, and seeded values over the whole range of that input's quantizer."""
    example = artifact.example[0]
    low, high = _range(artifact.model) or (float(example.min()), float(example.max()))
    shares = torch.rand(_DRAWN, *example.shape[1:], generator=torch.Generator().manual_seed(0))
    return torch.cat([example, low + (high - low) * shares])


def _range(model: onnx.ModelProto) -> tuple[float, float] | None:
    name = model.graph.input[0].name
    for entry in model.metadata_props:
        if entry.key == f"integer_input.{name}":
            facts = json.loads(entry.value)
            return min(facts["min"]) * max(facts["scale"]), max(facts["max"]) * max(facts["scale"])
    reached, constants = {name}, {each.name: each for each in model.graph.initializer}
    for node in (node for node in model.graph.node if node.input[0] in reached):
        if node.op_type == "MultiThreshold":
            rows = onnx.numpy_helper.to_array(constants[node.input[1]])
            steps = np.unique(rows[np.abs(rows) < 1e30])  # the others are never reached, or always
            margin = float(np.ptp(steps)) / (len(steps) - 1) if len(steps) > 1 else 1.0
            return (float(steps[0]) - margin, float(steps[-1]) + margin) if len(steps) else None
        reached.update(node.output)
    return None
