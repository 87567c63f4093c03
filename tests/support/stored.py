"""The networks whose files are kept for each format version. `python stored.py FOLDER` writes a new version's."""

import importlib
import inspect
import json
import pkgutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mobile_networks
import safetensors.torch
import token_networks
import torch
import torch.nn.functional as F
from fingerprints import fingerprint
from float_networks import Block, Mobile, settled
from qonnx_files import executed
from random_networks import Branches
from torch import nn

import core
from core import nn as qnn
from core import quant
from core.backend.handler import handled_by
from core.quant import AbsMax, Binary, Fixed, Int, IntBias, Learned, LearnedBits, MeanSigma, MinMax, Percentile, Ternary
from core_plugin_qonnx import import_model


def network():
    """Every kind of quantizer and scale rule. Files of earlier versions must load into it, so do not change it."""
    return nn.Sequential(
        qnn.QuantIdentity(Int(8, symmetric=False, scale=MinMax()), return_quant_tensor=True),
        qnn.QuantConv2d(1, 3, 2, weight_quant=Int(4, per_channel=True), bias_quant=IntBias(16)),
        qnn.QuantReLU(Int(4, power_of_two=True)),
        Branches(nn.Identity(), qnn.QuantTanh(), qnn.QuantEltwiseAdd(input_quant=Int(6))),
        Branches(nn.Identity(), qnn.QuantSigmoid(), qnn.QuantCat(3, output_quant=Int(6))),
        qnn.QuantMaxPool2d(2, stride=1),
        qnn.QuantAvgPool2d(2, stride=1, output_quant=Int(6, per_channel=True, scale=Percentile(99)), channels=3),
        qnn.QuantAdaptiveAvgPool2d((2, 3), output_quant=Int(8, scale=MeanSigma())),
        nn.Flatten(2),
        qnn.QuantConv1d(3, 2, 2, weight_quant=Binary()),
        qnn.QuantMaxPool1d(2),
        qnn.QuantHardTanh(Int(8, scale=Fixed(0.01), rounding="half_up")),
        nn.Flatten(),
        qnn.QuantLinear(4, 4, weight_quant=Ternary()),
        qnn.QuantTanh(),
        qnn.QuantActivation(nn.GELU()),
        qnn.QuantLinear(4, 3, weight_quant=Int(5, scale=Learned(AbsMax()))),
        qnn.QuantSigmoid(None),
    )


class Float(nn.Module):
    """Its graph calls each kind of helper. Checkpoints of earlier versions must load into `quantized()`."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU()
        self.side, self.weight = nn.Conv2d(2, 2, 1), nn.Parameter(torch.randn(4, 3))

    def forward(self, x, mode="plain"):
        y = self.relu(self.norm(self.conv(x)))
        with torch.no_grad():
            noise = torch.empty_like(y).uniform_() if self.training else 0
        y = torch.cat([self.relu(self.side(y) + y), y + noise], 1)
        y = F.dropout(F.adaptive_avg_pool2d(y, 1).view(len(x), -1), 0.1, self.training)
        return SimpleNamespace(scores=y @ self.weight if x.shape[2] > 2 else y)


def quantized():
    return core.quantize(Float().eval(), "standard", (torch.randn(2, 1, 6, 6), "plain"), weight_bits=4, check=False)


def write_quantized(folder):
    torch.manual_seed(0)
    model, x = quantized(), safetensors.torch.load_file(folder / "expected.safetensors")["input"]
    core.calibrate(model, [x], progress=False)
    torch.save(
        {"model": model, "state": model.state_dict(), "output": model(x).scores.detach()}, folder / "quantized.pt"
    )


def write_for_dpu(folder):
    """The DPU targets' layers and constraints. One scale is so far off that only the constraints keep it legal."""
    torch.manual_seed(0)
    pools = nn.AvgPool2d(3, 1), nn.AdaptiveAvgPool2d(1)
    branches = Branches(nn.Identity(), nn.Conv2d(2, 2, 1), None)
    x = torch.randn(4, 1, 8, 8)
    model = core.quantize(nn.Sequential(nn.Conv2d(1, 2, 2), nn.LeakyReLU(0.1), branches, *pools).eval(), "dpuv2", x)
    core.calibrate(model, [x], progress=False)
    model[2].right.output_quant.growth.data -= 4
    torch.save({"model": model, "input": x, "output": model(x).detach()}, folder / "dpu.pt")


def decoder():
    """The layers and widths that `network` lacks. Do not change it either."""
    hand_on = {"return_quant_tensor": True}
    return nn.Sequential(
        qnn.QuantIdentity(Int(LearnedBits(6)), **hand_on),
        qnn.QuantConvTranspose2d(1, 2, 2, 2, weight_quant=Int(LearnedBits(5, max_bits=6)), bias=False, **hand_on),
        qnn.ClampQuantAccumulator(10, **hand_on),
        qnn.TruncQuantAccumulator(LearnedBits(8), **hand_on),
        qnn.QuantScaleBias(2, weight_quant=Int(4, per_channel=True), bias_quant=IntBias()),
        *(qnn.QuantUpsample(scale_factor=2), qnn.QuantDropout(), nn.Flatten(2)),
        *(qnn.QuantConvTranspose1d(2, 1, 1), qnn.HadamardClassifier(64, 3)),
    )


def write_decoder(folder):
    torch.manual_seed(0)
    model, x = decoder(), torch.randn(4, 1, 2, 2)
    core.calibrate(model, [x], progress=False)
    for parameter in model.parameters():
        parameter.data -= 0.1 + torch.rand_like(parameter) / 5
    saved = {"model": model.eval(), "state": model.state_dict(), "input": x, "output": model(x).detach()}
    torch.save(saved, folder / "decoder.pt")


TARGETS = ("standard", "finn", "qonnx", "hls4ml", "dpuv1", "dpuv2")
# The target and the options of each file whose fingerprint is kept.
EXPORTS = {target: (target, {}) for target in TARGETS} | {
    "standard, qoperator": ("standard", {"form": "qoperator"}),
    "standard, one batch size": ("standard", {"dynamic_batch": False}),
    "finn, integer input": ("finn", {"integer_input": True}),
    "dpuv2, codes": ("dpuv2", {"weights": "codes"}),
}


def residual():
    """A float network that every target takes. Do not change it."""
    stem = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return settled(nn.Sequential(*stem, Block(4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)))


def residual_for(target):
    return core.quantize(residual(), target, torch.randn(1, 2, 8, 8), check=False)


def with_quantized_layers():
    return core.quantize_layers(residual(), weight_quant=Int(4, per_channel=True), input_quant=Int(8), exclude="0")


def write_residuals(folder):
    """The network for each target and from `quantize_layers`, the fingerprints of its files, and its integers."""
    torch.manual_seed(0)
    models = {target: residual_for(target) for target in TARGETS} | {"layers": with_quantized_layers()}
    x = torch.randn(8, 2, 8, 8)
    for name, model in models.items():
        core.calibrate(model, [x], progress=False)
        saved = {"model": model, "state": model.state_dict(), "input": x, "output": model(x).detach()}
        torch.save(saved, folder / f"residual_{name}.pt")
    files = {name: core.export(models[target], target, x[:1], **options) for name, (target, options) in EXPORTS.items()}
    hashes = {name: fingerprint(artifact.model) for name, artifact in files.items()}
    (folder / "fingerprints.json").write_text(json.dumps(hashes, indent=2) + "\n")
    core.save_integers(models["dpuv2"], x[:2], folder / "integers.safetensors")


def write_imported(folder):
    """The stored output is qonnx's, for the file that the model comes from."""
    torch.manual_seed(0)
    original, x = residual_for("qonnx"), torch.randn(4, 2, 8, 8)
    core.calibrate(original, [x], progress=False)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.onnx"
        core.export(original, "qonnx", x[:1]).save(path)
        model, (output,) = import_model(path), executed(path, x)
    torch.save({"model": model, "state": model.state_dict(), "input": x, "output": output}, folder / "imported.pt")


def write_with_arithmetic(folder):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 5, 5)
    model = core.quantize(settled(Mobile()), "standard", x)
    core.calibrate(model, [x], progress=False)
    torch.save({"model": model, "input": x, "output": model(x).detach()}, folder / "with_arithmetic.pt")


def write_later_targets(folder):
    """An equalized transformer, models for TFLite, and the checkpoint of one for GGUF."""
    torch.manual_seed(0)
    network, shape = mobile_networks.mobilenet_v3()
    sources = {
        "standard": (token_networks.Transformer(norm_first=False, depth=1), token_networks.sentences(4)),
        "tflite": (network, torch.randn(2, *shape)),
        "tflite_micro": (nn.Sequential(nn.Conv1d(2, 4, 3), nn.Upsample(9, mode="linear")).eval(), torch.randn(2, 2, 7)),
    }
    saved = {}
    for target, (original, x) in sources.items():
        model = core.quantize(original, target, x)
        core.ptq.equalize(model, [x], progress=False)
        core.calibrate(model, [x], progress=False)
        saved[target] = {"model": model, "input": x, "output": model(x).detach()}
    torch.save(saved, folder / "later_targets.pt")
    model, x = small_language_model(), torch.randint(32, (2, 6))
    torch.save({"state": model.state_dict(), "input": x, "output": model(x).logits.detach()}, folder / "llm.pt")


def small_language_model():
    from language_models import language_model

    from core_plugin_llm import Q4_1

    original = language_model("llama", vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    return core.quantize(original, "gguf", weight_bits=4, overrides={"*.up_proj.weight_quant": Q4_1})


class Reader(nn.Module):
    """Minifloats, groups, dynamic scales, accumulator limits and the layers for sequences. Do not change it."""

    def __init__(self):
        super().__init__()
        self.words = qnn.QuantEmbedding(9, 8, weight_quant=Int(4, group_size=3, symmetric=False))
        inner = {"weight_quant": quant.Float("e4m3fn"), "input_quant": Int(8, dynamic=True), "batch_first": True}
        self.attention = qnn.QuantMultiheadAttention(8, 2, **inner)
        self.rnn = qnn.QuantLSTM(8, 4, bidirectional=True, weight_quant=Int(6), input_quant=Int(8), batch_first=True)
        self.head = nn.Sequential(
            qnn.QuantLinear(8, 8, weight_quant=quant.MX("e2m1"), input_quant=quant.NVFP4()),
            qnn.QuantLinear(8, 8, weight_quant=Int(6, accumulator_bits=12), input_quant=Int(6, overflow="wrap")),
            qnn.QuantLinear(8, 3, weight_quant=Int(4, rounding="stochastic")),
        )

    def forward(self, x):
        y = self.words(x)
        return self.head(self.rnn(self.attention(y, y, y)[0])[0])


def write_reader(folder):
    torch.manual_seed(0)
    model, x = Reader().eval(), torch.randint(9, (4, 5))
    core.calibrate(model, [x], progress=False)
    saved = {"model": model, "state": model.state_dict(), "input": x, "output": model(x).detach()}
    torch.save(saved, folder / "reader.pt")


def write_pickled_names(folder):
    """Each class that a model can hold, and the functions that its graph or its hooks can name."""
    modules = [
        *(f"core.nn.{each.name}" for each in pkgutil.iter_modules(core.nn.__path__)),
        *(
            f"core.quant.{name}"
            for name in ("format", "quantizers", "scale_rules", "learned_bits", "narrowing", "specs")
        ),
        *(f"core.quant.{name}" for name in ("blocks", "block_scales", "float_specs", "accumulators")),
        "core.tensor.minifloat",
        *("core.tensor.grid", "core.tensor.quant_tensor", "core.function.autograd_ste_ops", "core.workflow.bit_loss"),
        *("core.graph.module", "core.graph.runtime", "core.graph.scripted", "core.backend.onnx.debug"),
        *("core.quant.recipe", "core_plugin_pyxir.constraints", "core_plugin_pyxir.layers"),
        *("core_plugin_standard.arithmetic", "core_plugin_tflite.arithmetic"),
        *("core.workflow.origin", "core.workflow.quantize_weights"),
        *("core_plugin_qonnx.importer.model", "core_plugin_qonnx.importer.modules"),
    ]
    names = ["core.graph.module:_blank", "core.quant.state:check_checkpoint", "core.graph.revisions:follow_checkpoint"]
    for module in modules:
        for name, value in vars(importlib.import_module(module)).items():
            is_named = inspect.isclass(value) or (inspect.isfunction(value) and module == "core.graph.runtime")
            if is_named and value.__module__ == module and not inspect.isabstract(value):
                names.append(f"{module}:{name}")
    (folder / "pickled_names.txt").write_text("\n".join(sorted(names)) + "\n")


def write_handled_layers(folder):
    def names(target):
        return sorted({layer.__name__ for handler in core.targets()[target].handlers for layer in handled_by(handler)})

    (folder / "handled.json").write_text(json.dumps({target: names(target) for target in TARGETS}))


def write(folder):
    torch.manual_seed(0)
    model, x = network(), torch.randn(4, 1, 6, 6)
    core.calibrate(model, [x], progress=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        (model(x) - torch.eye(4, 3)).square().sum().backward()
        optimizer.step()
    model.zero_grad()
    folder.mkdir(parents=True)
    safetensors.torch.save_file({"input": x, "output": model.eval()(x).detach()}, folder / "expected.safetensors")
    safetensors.torch.save_file(model.state_dict(), folder / "state.safetensors")
    torch.save(model, folder / "model.pt")
    write_quantized(folder)
    write_for_dpu(folder)
    write_decoder(folder)
    write_residuals(folder)
    write_imported(folder)
    write_with_arithmetic(folder)
    write_reader(folder)
    write_later_targets(folder)
    write_pickled_names(folder)
    write_handled_layers(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
