"""A target that is not ONNX: it writes JSON, and runs it in numpy. It is quick, so tests of the core's verbs use it."""

import json

import numpy as np
import torch
from torch import nn

from core.backend import BaseHandler, BaseManager
from core.nn import QuantIdentity, QuantLinear, QuantReLU
from core.quant import Int, IntBias


def mlp():
    weights = {"weight_quant": Int(4, power_of_two=True), "bias_quant": IntBias()}
    return nn.Sequential(
        QuantIdentity(Int(8, power_of_two=True), return_quant_tensor=True),
        QuantLinear(6, 8, **weights),
        QuantReLU(Int(4, power_of_two=True), return_quant_tensor=True),
        QuantLinear(8, 3, **weights),
    )


def quantizer_step(site):
    grid = site.output_grid
    return {"scale": grid.scale.item(), "low": grid.min_code, "high": grid.max_code}


class Step(BaseHandler):
    def forward(self, x):
        if "weight" in self.step:
            x = x @ torch.tensor(self.step["weight"]).T + torch.tensor(self.step["bias"])
        if "scale" in self.step:
            x = (x / self.step["scale"]).round().clamp(self.step["low"], self.step["high"]) * self.step["scale"]
        return x


class Input(Step):
    handled_layer = QuantIdentity

    def prepare_for_export(self, site):
        self.step = quantizer_step(site)


class Dense(Step):
    handled_layer = QuantLinear

    def prepare_for_export(self, site):
        grid = site.input_grids[0]
        if site.layer.out_features > 100:
            self.error("it has over 100 outputs.", "Split it.")
        self.step = {
            "weight": site.layer.quant_weight(grid).value.tolist(),
            "bias": site.layer.quant_bias(grid).value.tolist(),
        }
        if site.next is not None and isinstance(site.next.layer, QuantReLU):
            self.absorb(site.next)
            self.step |= quantizer_step(site.next)


class ToyManager(BaseManager):
    name = "toy"
    executor = "numpy"
    handlers = (Input, Dense)
    dynamic_batch = True

    def write(self, lowered):
        return json.dumps([handler.step for handler in lowered.handlers])

    def run(self, model, *inputs):
        x = inputs[0].numpy()
        for step in json.loads(model):
            if "weight" in step:
                x = x @ np.float32(step["weight"]).T + np.float32(step["bias"])
            if "scale" in step:
                x = np.rint(x / step["scale"]).clip(step["low"], step["high"]) * step["scale"]
        return [x]
