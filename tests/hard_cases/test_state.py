"""Scales and checkpoints of what `core.quantize` builds for each target."""

import copy
import io

import pytest
import safetensors.torch
import torch
from float_networks import settled
from hard_networks import (
    DPUS,
    KEEP_NORMS,
    assert_close_to_float,
    assert_names,
    conv,
    each_target,
    quantized,
    small_cnn,
)
from models import calibrated, images, round_trip
from torch import nn

import core


class Branches(nn.Module):
    """A sum and a concatenation, where targets share scales or tie them together."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = conv(), nn.BatchNorm2d(4)
        self.left, self.right, self.head = conv(4, 4, 1), conv(4, 2, 1), nn.Linear(96, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return self.head(torch.cat([(x + self.left(x)).relu(), self.right(x)], 1).flatten(1))


def fresh(target):
    """With other weights at each call, and no scales."""
    return core.quantize(settled(Branches()), target, images(1))


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model.train()(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_uncalibrated(model, call):
    with pytest.raises(core.NotCalibratedError, match=r"core\.calibrate") as caught:
        call()
    assert not model.get_submodule(caught.value.layer).calibrated


def weights_only(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each_target
def test_evaluating_or_exporting_before_calibration_raises(target, tmp_path):
    model, x = fresh(target), images()
    assert_uncalibrated(model, lambda: model(x))
    assert_uncalibrated(model, lambda: core.export(model, target, path=tmp_path / "net.onnx"))
    assert_uncalibrated(model, lambda: core.export(model.train(), target, x, verify=False))
    assert not list(tmp_path.iterdir())


@each_target
def test_calibrating_again_gives_the_new_scales(target):
    model, x = fresh(target), images(32)
    once, stale = calibrated(copy.deepcopy(model), x), calibrated(model, 100 * x)(x)
    assert_same_state(calibrated(model, x), once)
    assert torch.equal(model(x), once(x))
    assert not torch.equal(model(x), stale)


@each_target
def test_resuming_in_warm_up_gives_the_same_scales(target):
    batches = [images(2) * (1 + step / 50) for step in range(105)]  # the warm-up ends after 100
    whole, resumed = train(fresh(target), batches[:40]), fresh(target)
    resumed.load_state_dict(weights_only(whole.state_dict()))
    assert_same_state(train(resumed, batches[40:]), train(whole, batches[40:]))
    assert torch.equal(resumed.eval()(batches[0]), whole.eval()(batches[0]))


@each_target
def test_a_float_checkpoint_loads_strictly_and_leaves_the_scales_uncalibrated(target):
    x, norm = images(32), target in KEEP_NORMS
    model, twin = quantized(small_cnn(norm), target, 100 * x), small_cnn(norm)
    model.load_state_dict(twin.state_dict(), strict=True)
    assert_uncalibrated(model, lambda: model(x))
    assert_close_to_float(calibrated(model, x)(x), twin(x))


@each_target
def test_a_float_checkpoint_does_not_load_over_a_folded_norm(target):
    model = core.quantize(small_cnn(), target, images(1), fold_batch_norm=True)
    with pytest.raises((RuntimeError, core.CoreError), match="norm"):
        model.load_state_dict(small_cnn().state_dict())


@each_target
@pytest.mark.parametrize("option", ["weight_bits", "act_bits"])
def test_a_4_bit_checkpoint_does_not_load_into_an_8_bit_model(option, target):
    state = quantized(small_cnn(), target, images(), check=False, **{option: 4}).state_dict()
    model = quantized(small_cnn(), target, images())
    before = copy.deepcopy(model)
    with pytest.raises(core.ConfigError) as caught:
        model.load_state_dict(state)
    layer = "conv.weight_quant" if option == "weight_bits" else "conv.input_quant"
    assert_names(caught.value, layer, "bits=4.*bits=8")
    assert_same_state(model, before)


CHANGES = {
    "calibrate": lambda model, _: core.calibrate(model, [images()], progress=False),
    "optimize": lambda model, _: core.ptq.optimize(model, [images(32)], progress=False),
    "load_state_dict": lambda model, target: model.load_state_dict(calibrated(fresh(target), images()).state_dict()),
}


@each_target
@pytest.mark.parametrize("change", CHANGES)
def test_an_optimizer_built_earlier_still_trains_every_parameter(change, target):
    model = fresh(target)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-30)
    CHANGES[change](model, target)
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    before = copy.deepcopy(dict(model.named_parameters()))
    twin, batches = copy.deepcopy(model), [images() for _ in range(3)]
    assert_same_state(
        train(model, batches, optimizer), train(twin, batches, torch.optim.Adam(twin.parameters(), eps=1e-30))
    )
    still = [name for name, value in model.named_parameters() if torch.equal(value, before[name])]
    # On a DPU, a scale that a coarser one overrules has no gradient.
    assert [name for name in still if not (target in DPUS and name.endswith(".growth"))] == []


@each_target
@pytest.mark.parametrize("steps", [0, 3], ids=["never_ran", "trained"])
def test_round_trips(steps, target, tmp_path):
    model = train(fresh(target), [images() for _ in range(steps)]).eval()
    twins = [copy.deepcopy(model), round_trip(model), fresh(target), fresh(target)]
    twins[2].load_state_dict(weights_only(model.state_dict()))
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(twins[3], tmp_path / "model.safetensors")
    x, batches = images(), [images(), 30 * images()]
    for twin in twins:
        assert_same_state(twin, model)
        if steps:
            assert torch.equal(twin(x), model(x))
        else:
            assert_uncalibrated(twin, lambda twin=twin: twin(x))
    expected = train(model, batches).eval()(x)
    for twin in twins:  # each goes on by itself, with its scales shared and tied as before
        assert torch.equal(train(twin, batches).eval()(x), expected)
        assert_same_state(twin, model)
