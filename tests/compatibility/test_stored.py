"""What users stored with a release opens and computes the same, and exports to the same files."""

import copy
import importlib.util
import json
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from fingerprints import fingerprint
from float_networks import Clips, Mobile
from stored import (
    EXPORTS,
    TARGETS,
    Reader,
    decoder,
    network,
    quantized,
    residual_for,
    small_language_model,
    with_quantized_layers,
)

import core
from core.backend.handler import handled_by
from core.nn import QuantReLU
from core.quant import Int

STORED = Path(__file__).parent / "stored"
each_version = pytest.mark.parametrize("folder", sorted(STORED.glob("v*")), ids=lambda path: path.name)


def opened_residual(folder, name):
    return torch.load(folder / f"residual_{name}.pt", weights_only=False)


@each_version
def test_files_of_every_format_version_still_open(folder):
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    model = network()
    model.load_state_dict(safetensors.torch.load_file(folder / "state.safetensors"))
    for opened in (model, torch.load(folder / "model.pt", weights_only=False)):
        torch.testing.assert_close(opened.eval()(expected["input"]), expected["output"])
        opened.train()(expected["input"]).sum().backward()


@each_version
def test_quantized_float_models_of_every_format_version_still_open(folder):
    x = safetensors.torch.load_file(folder / "expected.safetensors")["input"]
    saved, model = torch.load(folder / "quantized.pt", weights_only=False), quantized()
    model.load_state_dict(saved["state"])
    for opened in (model, saved["model"]):
        torch.testing.assert_close(opened(x).scores, saved["output"])
        opened.train()(x[:3]).scores.sum().backward()


@each_version
def test_learned_widths_of_every_format_version_still_open(folder):
    saved, model = torch.load(folder / "decoder.pt", weights_only=False), decoder().eval()
    model.load_state_dict(saved["state"])
    for opened in (model, saved["model"]):
        torch.testing.assert_close(opened(saved["input"]), saved["output"])
        assert opened[1].quant_weight().bit_width < 5
        opened.train()(saved["input"]).sum().backward()


def test_the_current_format_version_has_stored_files():
    version = json.loads(bytes(QuantReLU().state_dict()["act_quant.format"].tolist()))["version"]
    assert (STORED / f"v{version}/model.pt").exists()


@each_version
@pytest.mark.parametrize("name", [*TARGETS, "layers"])
def test_residual_networks_still_open_and_load(folder, name):
    saved, model = opened_residual(folder, name), with_quantized_layers() if name == "layers" else residual_for(name)
    model.load_state_dict(saved["state"])
    for opened in (model, saved["model"]):
        torch.testing.assert_close(opened(saved["input"]), saved["output"])
        opened.train()(saved["input"]).sum().backward()


@each_version
@pytest.mark.parametrize("name", EXPORTS)
def test_a_stored_model_exports_to_the_same_file(folder, name):
    target, options = EXPORTS[name]
    saved = opened_residual(folder, target)
    file = core.export(saved["model"], target, saved["input"][:1], **options).model
    assert fingerprint(file) == json.loads((folder / "fingerprints.json").read_text())[name]


@each_version
def test_a_stored_model_gives_the_same_integers(folder, tmp_path):
    saved = opened_residual(folder, "dpuv2")
    core.save_integers(saved["model"], saved["input"][:2], tmp_path / "integers.safetensors")
    assert (tmp_path / "integers.safetensors").read_bytes() == (folder / "integers.safetensors").read_bytes()


@each_version
def test_every_name_that_a_pickle_can_hold_resolves(folder):
    names = (folder / "pickled_names.txt").read_text().split()
    for name in names:
        pkgutil.resolve_name(name)
    for path in folder.glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            content = archive.read(next(each for each in archive.namelist() if each.endswith("data.pkl")))
        used = {name.replace(" ", ":") for op, name, _ in pickletools.genops(content) if op.name == "GLOBAL"}
        assert {name for name in used if name.startswith("core")} <= set(names)


@each_version
def test_a_layer_that_a_target_has_gained_may_still_have_a_vendors_handler(folder):
    for target, released in json.loads((folder / "handled.json").read_text()).items():
        for handler in core.targets()[target].handlers:
            held = {layer.__name__ for layer in handled_by(handler) if layer not in handler.gives_way_for}
            assert held - {"QuantProduct"} <= set(released), (target, handler)  # that class is as new as its handlers


@each_version
@pytest.mark.long
def test_the_tutorials_plugin_as_released_still_conforms(folder):
    spec = importlib.util.spec_from_file_location("released_acme", folder / "acme_target.py")
    plugin = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plugin)
    assert list(core.testing.check_target(plugin.AcmeManager).values()).count(None) >= 4
    model, x = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 2), torch.nn.Linear(2, 2)).eval(), torch.randn(2, 1, 3, 3, 3)
    with pytest.warns(UserWarning, match="stay in float"):  # it has no handler for a layer that came after it
        assert type(core.quantize(model, plugin.AcmeManager, x).get_submodule("0")) is torch.nn.Conv3d


@pytest.mark.parametrize("bits", [8, 4])
def test_a_checkpoint_of_the_first_standard_recipe_computes_as_it_did(bits):
    """That recipe left residual sums in float, and had no limit on neighbouring weights."""
    saved = torch.load(STORED / "v1/first_standard_recipe.pt")[bits]
    model = core.quantize(Mobile().eval(), "standard", saved["input"][:1], weight_bits=bits)
    core.calibrate(model, [saved["input"]], progress=False)
    own, before = copy.deepcopy(model.state_dict()), model(saved["input"])
    with pytest.raises(core.ConfigError):
        model.load_state_dict(saved["state"] | {"stem.weight": torch.ones(1)})
    assert torch.equal(model(saved["input"]), before)
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["input"]), saved["output"])
    torch.testing.assert_close(model.state_dict(), saved["state"], rtol=0, atol=0)
    assert torch.equal(model.stem.quant_weight().codes(), saved["codes"])
    torch.testing.assert_close(core.export(model, "standard").run(saved["input"]), saved["output"], rtol=0, atol=0.01)
    core.load_checkpoint(model, own)
    assert torch.equal(model(saved["input"]), before)


@pytest.mark.filterwarnings("ignore:.*the weights of rnn stay in float")
@pytest.mark.parametrize("verb", ["quantize", "quantize_layers"])
def test_layers_that_a_checkpoint_holds_in_float_compute_as_they_did(verb):
    saved = torch.load(STORED / "v1/layers_left_in_float.pt")[verb]
    if verb == "quantize":
        model = core.quantize(Clips().eval(), "standard", saved["input"], check=False)
    else:
        model = core.quantize_layers(Clips().eval(), weight_quant=Int(4), input_quant=Int(8))
    core.calibrate(model, [saved["input"]], progress=False)
    own, before = copy.deepcopy(model.state_dict()), model(saved["input"])
    assert set(own) != set(saved["state"])
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["input"]), saved["output"])
    model.load_state_dict(own)
    assert torch.equal(model(saved["input"]), before)


@each_version
def test_minifloats_groups_and_sequence_layers_still_open(folder):
    saved, model = torch.load(folder / "reader.pt", weights_only=False), Reader().eval()
    model.load_state_dict(saved["state"])
    for opened in (model, saved["model"]):
        torch.testing.assert_close(opened(saved["input"]), saved["output"])
        opened.train()(saved["input"]).sum().backward()


@each_version
def test_an_imported_model_still_opens_and_trains(folder):
    saved = torch.load(folder / "imported.pt", weights_only=False)
    saved["model"].load_state_dict(saved["state"])
    torch.testing.assert_close(saved["model"].eval()(saved["input"]), saved["output"])
    saved["model"].train()(saved["input"]).square().sum().backward()
    assert saved["model"].conv1.weight.grad.any()


@each_version
def test_a_pickled_model_keeps_its_targets_arithmetic(folder):
    saved = torch.load(folder / "with_arithmetic.pt", weights_only=False)
    assert torch.equal(saved["model"](saved["input"]), saved["output"])
    assert core.export(saved["model"], "standard").verification.exact


@each_version
@pytest.mark.parametrize("target", ["standard", "tflite", "tflite_micro"])
def test_gains_and_the_kernels_of_tflite_still_open(folder, target):
    saved = torch.load(folder / "later_targets.pt", weights_only=False)[target]
    torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
    assert core.check(saved["model"], target, saved["input"], rehearse=False).ok


@each_version
def test_a_language_models_checkpoint_still_loads(folder):
    saved, model = torch.load(folder / "llm.pt"), small_language_model()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["input"]).logits, saved["output"])
