"""Asks every target about every layer and format. `python docs/_site/layers_by_target.py` rewrites the page."""

import copy
import itertools
import re
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

import core
from core import nn as qnn
from core.quant import MX, NVFP4, Float, Int, IntBias

PAGE = Path(__file__).parents[1] / "layers-by-target.md"
TARGETS = ("standard", "int8", "qonnx", "finn", "hls4ml", "dpuv1", "dpuv2")
INTRODUCTION = """# Layers and formats by target

Each cell is what `core.check` says of one layer in a small network, with 8 bits and power-of-two scales, or of one
format on a linear layer. A target's own page has the limits on formats and geometry. The targets for
[TFLite](targets/tflite.md#the-file) and for [language models](language-models.md#formats) have their own lists.
`python docs/_site/layers_by_target.py` generates this page from the plugins.
"""

ACT = Int(8, signed=True, power_of_two=True, rounding="half_up")
WEIGHTS = {"weight_quant": Int(8, power_of_two=True), "bias": False}
INNER = WEIGHTS | {"input_quant": ACT, "batch_first": True}
VECTOR, SHORT, SEQUENCE, IMAGE, VOLUME = (4,), (2, 4), (4, 4), (4, 4, 4), (4, 3, 3, 3)
# For each layer, one sample's shape, then the arguments and the keywords.
LAYERS = {
    "QuantLinear": (VECTOR, (4, 4), WEIGHTS),
    "QuantConv1d": (SEQUENCE, (4, 4, 3), WEIGHTS),
    "QuantConv2d": (IMAGE, (4, 4, 3), WEIGHTS),
    "QuantConv3d": (VOLUME, (4, 4, 3), WEIGHTS),
    "QuantConvTranspose1d": (SEQUENCE, (4, 4, 3, 2), WEIGHTS),
    "QuantConvTranspose2d": (IMAGE, (4, 4, 3, 2), WEIGHTS),
    "QuantConvTranspose3d": (VOLUME, (4, 4, 3, 2), WEIGHTS),
    "QuantEmbedding": (VECTOR, (9, 4), {"weight_quant": WEIGHTS["weight_quant"]}),
    "QuantMatMul": (SEQUENCE, (), {}),
    "QuantMultiheadAttention": (SEQUENCE, (4, 2), INNER),
    "QuantRNN": (SHORT, (4, 4), INNER),
    "QuantGRU": (SHORT, (4, 4), INNER),
    "QuantLSTM": (SHORT, (4, 4), INNER),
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
PLAIN = WEIGHTS["weight_quant"]
# For each format, the specs of a linear layer's weight and input.
FORMATS = {
    "Weights in FP8": (Float("e4m3fn", power_of_two=True), ACT),
    "Activations in FP8": (PLAIN, Float("e4m3fn", power_of_two=True)),
    "Weights in another minifloat": (Float("e2m1", power_of_two=True), ACT),
    "Activations in another minifloat": (PLAIN, Float("e2m1", power_of_two=True)),
    "Integer weights in groups": (attrs.evolve(PLAIN, group_size=16), ACT),
    "Integer activations in groups": (PLAIN, attrs.evolve(ACT, group_size=16)),
    "Dynamic integer activations": (PLAIN, Int(8, dynamic=True)),
    "Dynamic integer activations in groups": (PLAIN, Int(8, dynamic=True, group_size=16)),
    "Weights in MXINT8": (MX("int8"), ACT),
    "Weights in MXFP8": (MX("e4m3fn"), ACT),
    "Weights in MXFP4": (MX("e2m1"), ACT),
    "Activations in MXINT8": (PLAIN, MX("int8")),
    "Activations in MXFP4": (PLAIN, MX("e2m1")),
    "Weights in NVFP4": (NVFP4(), ACT),
    "Activations in NVFP4": (PLAIN, NVFP4()),
    "Wrap-around": (PLAIN, attrs.evolve(ACT, overflow="wrap")),
    "Weights that trained with stochastic rounding": (attrs.evolve(PLAIN, rounding="stochastic"), ACT),
    "`accumulator_bits`": (attrs.evolve(PLAIN, accumulator_bits=16), ACT),
}


class Probe(nn.Module):
    """The layer, behind a convolution where it takes images, and with a quantizer wherever a target may need one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if name in FORMATS:
            (weight, activation), name = FORMATS[name], "QuantLinear"
            self.shape, args, kwargs = (
                (32,),
                (32, 4),
                {"weight_quant": weight, "input_quant": activation, "bias": False},
            )
        else:
            self.shape, args, kwargs = LAYERS[name]
        self.entry, self.middle = (qnn.QuantIdentity(ACT, return_quant_tensor=True) for _ in range(2))
        self.conv, self.side = (qnn.QuantConv2d(4, 4, 1, return_quant_tensor=True, **WEIGHTS) for _ in range(2))
        self.layer, self.exit = getattr(qnn, name)(*args, **kwargs), qnn.QuantIdentity(ACT)
        rounds = hasattr(self.layer, "act_quant")
        if rounds or name.startswith(("QuantMax", "QuantCat", "QuantDropout", "QuantUpsample")):
            self.exit = nn.Identity()
        if rounds or self.shape != IMAGE:
            self.middle = nn.Identity()
        if "input_quant" in kwargs or name == "QuantEmbedding":
            self.entry = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        if isinstance(self.layer, qnn.QuantMatMul):
            return self.exit(self.layer(x, x))
        if isinstance(self.layer, qnn.QuantMultiheadAttention):
            return self.exit(self.layer(x, x, x)[0])
        if isinstance(self.layer, nn.RNNBase):
            return self.exit(self.layer(x)[0])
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
    x = torch.randint(9, (8, *model.shape)) if name == "QuantEmbedding" else torch.randn(8, *model.shape)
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
    errors = [each for each in report.problems if each.severity == "error" and each.layer.partition(".")[0] == "layer"]
    assert report.ok or errors, f"{target} refuses another part of the network: {report.problems}"
    if not errors:
        return None
    cause = re.sub(
        r"^(input_quant: )?its (result|weight) (?=is |has (a scale|scales) |wraps )", "it ", errors[0].message
    )
    return f"{cause} | {errors[0].remedy}".replace(f"target {target!r}", "the target")


def page() -> str:
    lines, reasons = [INTRODUCTION.rstrip()], dict[tuple[str, str], list[str]]()
    for heading, names in (("Layer", LAYERS), ("Format", FORMATS)):
        lines += ["", f"## {heading}s", "", f"| {heading} | {' | '.join(f'`{each}`' for each in TARGETS)} |"]
        lines.append("|---" * (len(TARGETS) + 1) + "|")
        for name in names:
            (model, x), shown = probe(name), f"`{name}`" if name in LAYERS else name
            found = {target: refusal(model, target, x) for target in TARGETS}
            lines.append(f"| {shown} | {' | '.join('no' if why else '**yes**' for why in found.values())} |")
            for why, targets in itertools.groupby(filter(found.get, found), found.get):
                reasons.setdefault((", ".join(f"`{each}`" for each in targets), str(why)), []).append(shown)
    lines += ["", "## Why one is refused", "", "| Target | Layer or format | Cause | Remedy |", "|---|---|---|---|"]
    lines += [f"| {targets} | {', '.join(names)} | {why} |" for (targets, why), names in sorted(reasons.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
