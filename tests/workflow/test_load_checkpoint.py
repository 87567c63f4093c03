import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import core
from core.nn import QuantLinear, QuantReLU


def build():
    return nn.Sequential(QuantLinear(4, 4), QuantReLU(), QuantLinear(4, 2))


@pytest.fixture
def state():
    core.calibrate(model := build(), [torch.randn(32, 4)], progress=False)
    return model.state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loads(checkpoint, state, **options):
    model = build()
    assert core.load_checkpoint(model, checkpoint, **options) == ([], [])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


LAYOUTS = {
    "beside a loss": lambda s: {"state_dict": under("model.", s) | {"loss.weight": torch.ones(2)}, "epoch": 3},
    "any attribute": lambda s: {"state_dict": under("_orig_mod.backbone.net.", s)},
    "averaged": lambda s: under("module.", s) | {"n_averaged": torch.tensor(3)},
    "no dot": lambda s: under("ema_", s),
    "a compiled part": lambda s: {key.replace("0.", "0._orig_mod.", 1): x for key, x in s.items()},
    "beside the epoch": lambda s: s | {"epoch": 3},
    "any key": lambda s: {"run": {"generator": s, "optimizer": {"state": {0: {}}, "param_groups": []}}},
    "beside another shape": lambda s: {"student": s, "teacher": {key: x.new_ones(9) for key, x in s.items()}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_entries_are_found(layout, state):
    assert_loads(LAYOUTS[layout](state), state)


def test_several_places_are_listed(state):
    checkpoint = {"state_dict": under("online.", build().state_dict()) | under("ema.", state)}
    with pytest.raises(core.ConfigError, match=r"several places: 'state_dict.online.', 'state_dict.ema.'"):
        core.load_checkpoint(build(), checkpoint)
    with pytest.raises(core.ConfigError, match="not under 'best'"):
        core.load_checkpoint(build(), checkpoint, prefix="best")
    for prefix in ("state_dict.ema.", "ema"):
        assert_loads(checkpoint, state, prefix=prefix)


def test_a_part_of_the_model_is_named(state):
    with pytest.raises(core.ConfigError, match="a part of the model: `body`"):
        core.load_checkpoint(nn.ModuleDict({"body": build()}), state)


def test_shards_under_the_home_folder(state, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, tmp_path / name)
    assert_loads("~", state)  # with no index
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for path in ("~", "~/model.safetensors.index.json", "~/model-00001-of-00002.safetensors"):
        assert_loads(path, state)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(core.ConfigError, match=r"model-00002-of-00002\.safetensors is missing"):
        core.load_checkpoint(build(), tmp_path)


def test_a_checkpoint_of_brevitas_is_recognised():
    state = {key: value for key, value in build().state_dict().items() if "_quant." not in key}
    state["1.act_quant.fused_activation_quant_proxy.tensor_quant.scaling_impl.value"] = torch.tensor(6.0)
    with pytest.raises(core.ConfigError, match=r"from-brevitas\.md"):
        core.load_checkpoint(model := build(), state)
    with pytest.warns(UserWarning, match="Brevitas"):
        core.load_checkpoint(model, state, strict=False)
    assert torch.equal(model[0].weight, state["0.weight"])


def test_a_module_of_brevitas_is_recognised():
    model = nn.Sequential(type("QuantLinear", (nn.Linear,), {"__module__": "brevitas.nn.quant_linear"})(4, 2))
    for verb in (core.quantize, core.export):
        with pytest.raises(core.ConfigError, match=r"(?s)0: it is a Brevitas module.*from-brevitas.md"):
            verb(model, "standard", torch.randn(1, 4))


def test_an_onnx_file_is_recognised(tmp_path):
    x = torch.randn(8, 4)
    core.calibrate(model := build(), [x], progress=False)
    file = core.export(model, "qonnx", x, tmp_path / "net.bin").model
    with pytest.raises(core.ConfigError, match="ONNX file"):
        core.load_checkpoint(model, tmp_path / "net.bin")
    for given in ("net.onnx", file):
        with pytest.raises(core.ConfigError, match="starts from PyTorch"):
            core.quantize(given, "standard", x)


def test_another_library_may_wrap_the_loader(state, monkeypatch):
    plain = nn.Module.load_state_dict
    monkeypatch.setattr(nn.Module, "load_state_dict", lambda *args, **kwargs: plain(*args, **kwargs))
    assert_loads(state, state)
