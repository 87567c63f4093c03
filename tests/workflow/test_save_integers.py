import json

import numpy as np
import pytest
import torch
from models import Lambda, calibrated, cnn, fixed, images, po2, snapshot
from safetensors import safe_open
from safetensors.numpy import load_file
from torch import nn

import core
from core.nn import QuantConv2d, QuantEltwiseAdd, QuantIdentity, QuantLinear, QuantReLU
from core.quant import Int, IntBias


def saved(model, x, path):
    core.save_integers(model, x, path)
    with safe_open(path, "np") as file:
        return load_file(path), json.loads(file.metadata()["core-quant"])


def recomputed(file, notes):
    """Every call's codes from the first quantizer's, in integers. A scale serves only to find a shift."""
    codes = {}

    def steps(key):
        return (codes[key] if key in codes else file[key]).astype("int64") - file[f"{key}_zero_point"]

    for call in notes["calls"]:
        name, options, result = call["name"], call["options"], f"{call['name']}.output"
        if call["sources"][0].startswith("inputs/"):
            codes[result] = file[result]
            continue
        x, *others = map(steps, call["sources"])
        if call["type"] == "QuantConv2d":
            padded = np.pad(x, [(0, 0), (0, 0), *[(pad, pad) for pad in options["padding"]]])
            windows = np.lib.stride_tricks.sliding_window_view(padded, options["kernel_size"], (2, 3))
            y = np.einsum("nchwij,ocij->nohw", windows, steps(f"{name}.weight")) + steps(f"{name}.bias")[:, None, None]
        elif call["type"] == "QuantLinear":
            y = x @ steps(f"{name}.weight").T + steps(f"{name}.bias")
        elif call["type"] == "QuantEltwiseAdd":
            y = x + others[0]
        elif call["type"] == "flatten":
            y = x.reshape(len(x), -1)
        else:
            x, form = np.maximum(x, 0) if call["type"] == "QuantReLU" else x, notes["formats"][result]
            assert (call["quantizes"], form["rounding"]) == (True, "half_up")
            shift = np.log2(file[f"{result}_scale"] / file[f"{call['sources'][0]}_scale"]).astype("int64") + 8
            y = ((x << 8) + (1 << (shift - 1))) >> shift
            y = y.clip(*[form[end] - int(file[f"{result}_zero_point"]) for end in ("min_code", "max_code")])
        codes[result] = y + file[f"{result}_zero_point"]
    return codes


def test_numpy_integers_recompute_the_network(tmp_path):
    def forward(m, x):
        y = m.relu(m.conv(x))
        return {"logits": m.fc(m.add(m.again(y), y).flatten(1))}

    act, weights = {"rounding": "half_up"}, {"weight_quant": po2(4, per_channel=True), "bias_quant": IntBias()}
    layers = {
        "conv": QuantConv2d(2, 3, 3, input_quant=po2(symmetric=False, **act), **weights),
        "relu": QuantReLU(po2(4, **act), return_quant_tensor=True),
        "again": QuantConv2d(3, 3, 3, padding=1, weight_quant=po2(5, symmetric=False), bias_quant=IntBias()),
        "add": QuantEltwiseAdd(input_quant=po2(6, **act), return_quant_tensor=True),
        "fc": QuantLinear(48, 5, **weights),
    }
    x = images()
    model = calibrated(Lambda(forward, **layers), x)
    before = snapshot(model)
    file, notes = saved(model, x, tmp_path / "net.safetensors")
    assert snapshot(model) == before
    codes = recomputed(file, notes)
    assert len(codes) == 9
    for key, found in codes.items():
        assert np.array_equal(found, file[key]), key
    assert (notes["version"], notes["outputs"]) == (1, {"outputs/logits": "fc.output"})
    assert np.array_equal(codes["fc.output"] * file["fc.output_scale"], model(x)["logits"].detach())
    assert np.array_equal(file["outputs/logits"], model(x)["logits"].detach())
    assert np.array_equal(file["inputs/x"], x)
    assert np.array_equal(file["again.input"], file["relu.output"])
    assert [file[key].dtype.name for key in ("conv.weight", "conv.bias", "conv.input")] == ["int8", "int32", "uint8"]
    core.save_integers(model, x, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "net.safetensors").read_bytes()


def test_what_is_float_is_stored_as_float(tmp_path):
    model, x = nn.Sequential(QuantConv2d(2, 3, 1), nn.BatchNorm2d(3, eps=0.5), QuantReLU(Int(4))), images()
    file, notes = saved(calibrated(model, x), x, tmp_path / "net.safetensors")
    assert {file[key].dtype.name for key in ("0.input", "0.bias", "0.output", "1.weight", "1.running_var")} == {
        "float32"
    }
    assert set(notes["formats"]) == {"0.weight", "2.output"}
    assert notes["calls"][1]["options"]["eps"] == 0.5
    assert not any("_quant" in key for key in file)


def test_functions_are_described_in_strict_json(tmp_path):
    def forward(m, x):
        return m.outputs(m.outputs(x).chunk(2, 1)[1][..., :2].clamp(0, torch.inf))

    file, notes = saved(Lambda(forward, outputs=QuantIdentity(fixed(0.5))), torch.randn(3, 6), tmp_path / "net")
    calls = {call["type"]: call for call in notes["calls"]}
    part = next(call for call in notes["calls"] if call["sources"] == ["chunk.output_1"])
    assert np.array_equal(file[f"{part['name']}.output"], file["outputs.output"][:, 3:])
    assert calls["getitem"]["options"]["args"][1] == ["...", {"slice": [None, 2, None]}]
    assert calls["clamp"]["options"]["args"] == [{"tensor": "clamp.input"}, 0, "inf"]
    assert [calls["QuantIdentity"][field] for field in ("name", "path")] == ["outputs_2", "outputs"]


def test_failures_leave_no_file_and_inexact_sums_are_announced(tmp_path):
    path, x = tmp_path / "net.safetensors", images()
    with pytest.raises(core.NotCalibratedError):
        core.save_integers(cnn(), x, path)
    with pytest.raises(core.UnsupportedError, match="NaN"):
        core.save_integers(calibrated(cnn(), x), x * torch.nan, path)
    with pytest.raises(core.CoreError, match="does not exist"):
        core.save_integers(calibrated(cnn(), x), x, tmp_path / "missing" / "net")
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=r"^0.output: its codes pass 2\*\*22"):
        core.save_integers(nn.Sequential(QuantIdentity(fixed(1e-7, 32))), x, path)


def test_the_options_are_those_of_the_call(tmp_path):
    def forward(m, x):
        y = m.up(x, output_size=(12, 11))
        return m.cat([y, y], 3)

    model = Lambda(forward, up=core.nn.QuantConvTranspose2d(2, 2, 3, 2, 1), cat=core.nn.QuantCat())
    core.save_integers(model, torch.randn(1, 2, 6, 6), tmp_path / "file")
    with safe_open(tmp_path / "file", "np") as file:
        up, cat = json.loads(file.metadata()["core-quant"])["calls"]
    assert (up["options"]["output_padding"], cat["options"]["dim"]) == ([1, 0], 3)
