"""Asks every installed target about every layer. `python docs/_site/layers_by_target.py` rewrites the page."""

import copy
import itertools
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

import core
from core import nn as qnn
from core.quant import Int, IntBias

PAGE = Path(__file__).parents[1] / "layers-by-target.md"
TARGETS = ("standard", "int8", "qonnx", "finn", "hls4ml", "dpuv1", "dpuv2")
INTRODUCTION = """# Layers by target

Each cell is what `core.check` says of one layer in a small network, with 8 bits and power-of-two scales. A target's
own page has the limits on formats and geometry. `python docs/_site/layers_by_target.py` generates this page from the
plugins.
"""

ACT = Int(8, signed=True, power_of_two=True, rounding="half_up")
WEIGHTS = {"weight_quant": Int(8, power_of_two=True), "bias": False}
VECTOR, SEQUENCE, IMAGE = (4,), (4, 4), (4, 4, 4)
# For each layer, one sample's shape, then the arguments and the keywords.
LAYERS = {
    "QuantLinear": (VECTOR, (4, 4), WEIGHTS),
    "QuantConv1d": (SEQUENCE, (4, 4, 3), WEIGHTS),
    "QuantConv2d": (IMAGE, (4, 4, 3), WEIGHTS),
    "QuantConvTranspose1d": (SEQUENCE, (4, 4, 3, 2), WEIGHTS),
    "QuantConvTranspose2d": (IMAGE, (4, 4, 3, 2), WEIGHTS),
    "QuantScaleBias": (IMAGE, (4,), WEIGHTS | {"bias": True, "bias_quant": IntBias()}),
    "HadamardClassifier": (VECTOR, (4, 4), {}),
    "QuantIdentity": (IMAGE, (ACT,), {}),
    "QuantReLU": (IMAGE, (ACT,), {}),
    "QuantHardTanh": (IMAGE, (ACT,), {"min_val": 0, "max_val": 6}),
    "QuantSigmoid": (IMAGE, (ACT,), {}),
    "QuantTanh": (IMAGE, (ACT,), {}),
    "QuantActivation": (IMAGE, (nn.ELU(), ACT), {}),
    "QuantEltwiseAdd": (IMAGE, (), {}),
    "QuantCat": (IMAGE, (), {}),
    "QuantMaxPool1d": (SEQUENCE, (2,), {}),
    "QuantMaxPool2d": (IMAGE, (2,), {}),
    "QuantAvgPool2d": (IMAGE, (2,), {}),
    "QuantAdaptiveAvgPool2d": (IMAGE, (1,), {}),
    "QuantUpsample": (IMAGE, (), {"scale_factor": 2}),
    "QuantDropout": (IMAGE, (), {}),
    "TruncQuantAccumulator": (IMAGE, (8,), {}),
    "ClampQuantAccumulator": (IMAGE, (8,), {}),
}


class Probe(nn.Module):
    """The layer, behind a convolution where it takes images, and with a quantizer wherever a target may need one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.shape, args, kwargs = LAYERS[name]
        self.entry, self.middle = (qnn.QuantIdentity(ACT, return_quant_tensor=True) for _ in range(2))
        self.conv, self.side = (qnn.QuantConv2d(4, 4, 1, return_quant_tensor=True, **WEIGHTS) for _ in range(2))
        self.layer, self.exit = getattr(qnn, name)(*args, **kwargs), qnn.QuantIdentity(ACT)
        rounds = hasattr(self.layer, "act_quant")
        if rounds or name.startswith(("QuantMax", "QuantCat", "QuantDropout", "QuantUpsample")):
            self.exit = nn.Identity()
        if rounds or self.shape != IMAGE:
            self.middle = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        y = self.middle(self.conv(x)) if self.shape == IMAGE else x
        if isinstance(self.layer, qnn.QuantEltwiseAdd):
            return self.exit(self.layer(y, self.middle(self.side(x))))
        if isinstance(self.layer, qnn.QuantCat):
            return self.layer([y, self.middle(self.side(x))])
        return self.exit(self.layer(y))


def probe(name: str) -> tuple[nn.Module, Tensor]:
    """A calibrated network with this layer, and its data."""
    torch.manual_seed(0)
    model = Probe(name).eval()
    x = torch.randn(8, *model.shape)
    model = core.graph.trace(model, x[:1])
    core.calibrate(model, [x], progress=False)
    return model, x


def refusal(model: nn.Module, target: str, x: Tensor) -> str | None:
    """What the handlers say. The tests of the hard cases export each layer that they take."""
    if target == "int8":  # it rounds ties to even, and the DPU rounds them up
        model = copy.deepcopy(model)
        for quantizer in (each for each in model.modules() if hasattr(each, "form")):
            quantizer.form = attrs.evolve(quantizer.form, rounding="half_even")
    report = core.check(model, target, x[:1], rehearse=False)
    errors = [each for each in report.problems if each.severity == "error" and each.layer == "layer"]
    assert report.ok or errors, f"{target} refuses another part of the network: {report.problems}"
    return f"{errors[0].message} | {errors[0].remedy}" if errors else None


def page() -> str:
    lines = [
        INTRODUCTION,
        f"| Layer | {' | '.join(f'`{each}`' for each in TARGETS)} |",
        "|---" * (len(TARGETS) + 1) + "|",
    ]
    reasons: dict[tuple[str, str], list[str]] = {}
    for name in LAYERS:
        model, x = probe(name)
        found = {target: refusal(model, target, x) for target in TARGETS}
        lines.append(f"| `{name}` | {' | '.join('no' if why else '**yes**' for why in found.values())} |")
        for why, targets in itertools.groupby(filter(found.get, found), found.get):
            reasons.setdefault((", ".join(f"`{each}`" for each in targets), str(why)), []).append(f"`{name}`")
    lines += ["", "## Why a layer is refused", "", "| Target | Layer | Cause | Remedy |", "|---|---|---|---|"]
    lines += [f"| {targets} | {', '.join(names)} | {why} |" for (targets, why), names in sorted(reasons.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
