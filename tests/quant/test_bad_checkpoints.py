"""A checkpoint that does not fit gets a clear error, and leaves the model as it was."""

import copy
import functools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import core
from core import nn as qnn
from core.quant import Int

X = torch.linspace(-1, 1, 24).view(6, 4)


def floats(outputs=2):
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, outputs))


def by_hand(outputs=2, first=qnn.QuantIdentity):
    return nn.Sequential(
        first(), qnn.QuantLinear(4, 5), nn.BatchNorm1d(5), qnn.QuantReLU(), qnn.QuantLinear(5, outputs)
    )


MODELS = {
    "by hand": by_hand,
    "quantize": lambda outputs=2: core.quantize(floats(outputs), "standard", X, check=False),
    "quantize_layers": lambda outputs=2: core.quantize_layers(floats(outputs), weight_quant=Int(4), input_quant=Int(8)),
    "float first": lambda outputs=2: by_hand(outputs, lambda: nn.Linear(4, 4)),
}


def used(model):
    model(X * torch.rand(()) + torch.rand(()))
    return model.eval()


def newer(state):
    key = [key for key in state if key.endswith(".format")][-1]
    text = json.dumps(json.loads(bytes(state[key].tolist())) | {"version": 99})
    return state | {key: torch.tensor(list(text.encode()), dtype=torch.uint8)}


def without_a_quantizer(state):
    prefix = [key for key in state if key.endswith(".steps")][-1].removesuffix("steps")
    return {key: value for key, value in state.items() if not key.startswith(prefix)}


def changed(build, ending, change):
    """A state_dict whose last entry with this ending is changed, or dropped for None."""
    state = used(build()).state_dict()
    key = [key for key in state if key.endswith(ending)][-1]
    value = change(state.pop(key))
    return state if value is None else state | {key: value}


FAULTS = {
    "no format": (lambda build: changed(build, "weight_quant.format", lambda x: None), "Missing key.*format"),
    "diverged": (lambda build: changed(build, ".scale", lambda x: x * torch.nan), "`scale` holds NaN"),
    "codes": (lambda build: changed(build, ".weight", lambda x: x.to(torch.int8)), "holds codes"),
    "cut short": (lambda build: dict(list(used(build()).state_dict().items())[:-3]), "incomplete.*Missing key"),
    "a quantizer less": (lambda build: without_a_quantizer(used(build()).state_dict()), "incomplete.*Missing key"),
    "another shape": (lambda build: used(build(3)).state_dict(), "(size mismatch for 4.weight|with channels=3)"),
    "a layer more": (lambda build: used(build()).state_dict() | {"5.weight": X}, "another model.*5.weight"),
    "newer": (lambda build: newer(used(build()).state_dict()), "format version 99"),
}


def assert_refused(model, load, message):
    before, output, tensors = copy.deepcopy(model.state_dict()), model(X), list(model.parameters())
    with pytest.raises(core.ConfigError, match=f"(?s){message}.*Remedy"):
        load()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(model(X), output)
    assert all(a is b for a, b in zip(model.parameters(), tensors, strict=True))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_model_stays_as_it_was(kind, fault):
    make, message = FAULTS[fault]
    model, state = used(MODELS[kind]()), make(MODELS[kind])
    assert_refused(model, lambda: core.load_checkpoint(model, state), message)
    if kind == "float first":
        with pytest.raises(core.ConfigError, match=r"(?s)already loaded what fits of `0`.*core\.load_checkpoint"):
            model.load_state_dict(state)
    else:
        assert_refused(model, lambda: model.load_state_dict(state), message)
        assert_refused(model, lambda: model.load_state_dict(state, assign=True), message)


def test_a_model_without_scales_gets_none_from_a_refused_checkpoint():
    model = by_hand().eval()
    with pytest.raises(RuntimeError, match="size mismatch"):  # as torch raises it
        model.load_state_dict(used(by_hand(3)).state_dict())
    with pytest.raises(core.NotCalibratedError):
        model(X)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_file_loads_whole_or_not_at_all(save, tmp_path):
    model, source, path = used(MODELS["float first"]()), used(MODELS["float first"]()), tmp_path / "file"
    save(source.state_dict(), path)
    content = path.read_bytes()
    for length in (0, 5, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        assert_refused(model, lambda: core.load_checkpoint(model, path), "file: it (cannot be read|is damaged)")
    path.write_bytes(content)
    core.load_checkpoint(model, path)
    assert torch.equal(model(X), source(X))


def test_nested_prefixed_and_shared_entries_are_found(tmp_path):
    def sharing():
        model = by_hand()
        model[1].input_quant = model[0].act_quant
        return used(model)

    source, path = sharing(), tmp_path / "file.safetensors"
    safetensors.torch.save_model(source, path)
    for checkpoint in (path, {"epoch": 3, "state_dict": {f"module.{k}": x for k, x in source.state_dict().items()}}):
        model = sharing()
        core.load_checkpoint(model, checkpoint)
        assert torch.equal(model(X), source(X))


def test_a_checkpoint_with_nothing_for_the_model_is_refused_even_if_not_strict():
    model = used(by_hand())
    assert_refused(model, lambda: core.load_checkpoint(model, {"fc.weight": X}, strict=False), "none of the model's")


def test_a_module_that_renames_its_keys_still_loads():
    def rename(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "gamma")

    model, source = used(by_hand()), used(by_hand())
    model[2].register_load_state_dict_pre_hook(rename)
    model.load_state_dict({key.replace("2.weight", "2.gamma"): x for key, x in source.state_dict().items()})
    assert torch.equal(model(X), source(X))


def test_a_flipped_bit_is_found(tmp_path):
    model, state, path = used(by_hand()), used(by_hand()).state_dict(), tmp_path / "file.pt"
    torch.save(state, path)
    content = bytearray(path.read_bytes())
    content[content.index(state["1.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(model, lambda: core.load_checkpoint(model, path), "damaged")


def test_an_object_beside_the_tensors_is_named(tmp_path):
    model, path = used(by_hand()), tmp_path / "file.pt"
    torch.save({"state_dict": model.state_dict(), "accuracy": np.float64(0.9)}, path)
    assert_refused(model, lambda: core.load_checkpoint(model, path), r"more than tensors \(numpy")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("options", [{}, {"fold_batch_norm": False, "quantize_batch_norm": True}])
def test_a_float_checkpoint_is_refused_where_batch_norms_became_weights(options, strict):
    source = used(floats())
    model = used(core.quantize(source, "standard", X, check=False, **options).train())
    for load in (core.load_checkpoint, nn.Module.load_state_dict):
        call = functools.partial(load, model, source.state_dict(), strict=strict)
        assert_refused(model, call, "has a batch norm here")


def test_a_classifier_takes_only_signs():
    model = used(nn.Sequential(qnn.QuantLinear(4, 4), qnn.HadamardClassifier(4, 2)))
    state = model.state_dict() | {"1.weight": torch.randn(2, 4)}
    state["0.bias"] = torch.zeros(4)
    assert_refused(model, lambda: model.load_state_dict(state), "other values than 1 and -1")


def test_what_a_lenient_load_skips_is_returned():
    model = used(by_hand())
    state = {key: x for key, x in model.state_dict().items() if key != "4.bias"} | {"5.weight": X}
    skipped = core.load_checkpoint(model, state, strict=False)
    assert (skipped.missing_keys, skipped.unexpected_keys) == (["4.bias"], ["5.weight"])


def test_a_model_without_memory_is_refused():
    with pytest.raises(core.ConfigError, match=r"(?s)meta device.*to_empty"):
        core.load_checkpoint(by_hand().to("meta"), by_hand().state_dict())
