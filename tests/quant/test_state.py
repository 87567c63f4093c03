import copy
import io
import json

import pytest
import safetensors.torch
import torch
import torch.utils.checkpoint
from models import calibrated, cnn, images, po2
from torch import nn

import core
from core.nn import QuantConv2d, QuantLinear, QuantReLU
from core.quant import AbsMax, Binary, Fixed, Int, Learned


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model.train()(batch).square().mean().backward()
        optimizer.step()
    return model


def same_state(a, b):
    return list(a) == list(b) and all(torch.equal(a[key], b[key]) for key in a)


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def loaded(state):
    model = cnn()
    model.load_state_dict(state)
    return model


def test_evaluating_before_calibration_names_the_layer_and_the_remedy():
    with pytest.raises(core.NotCalibratedError, match=r"^0\.inp\.act_quant: .*\n.*core\.calibrate"):
        nn.Sequential(cnn()).eval()(images())
    with pytest.raises(core.NotCalibratedError, match=r"^QuantReLU\.act_quant"):
        QuantReLU().eval()(images())


def test_all_state_exists_at_construction_and_eval_changes_none():
    model = cnn()
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    before = copy.deepcopy(train(model, [images()]).state_dict())
    model.eval()(100 * images())
    assert {key: value.shape for key, value in before.items()} == shapes
    assert same_state(model.state_dict(), before)


@pytest.mark.parametrize("stop", [1, 40, 100])
def test_resuming_in_warm_up_gives_the_same_scales(stop):
    batches = [images(2) * (1 + step / 50) for step in range(110)]
    whole = cnn(power_of_two=False)
    resumed = cnn(power_of_two=False)
    resumed.load_state_dict(through_file(train(copy.deepcopy(whole), batches[:stop]).state_dict()))
    assert same_state(train(resumed, batches[stop:]).state_dict(), train(whole, batches).state_dict())


def test_a_float_checkpoint_loads_strictly_and_leaves_scales_uncalibrated():
    twin = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))
    model = nn.Sequential(
        QuantConv2d(2, 3, 3, input_quant=Int(8)), nn.BatchNorm2d(3), QuantReLU(), nn.Flatten(), QuantLinear(48, 2)
    )
    x = images(64)
    calibrated(model, 100 * x).load_state_dict(twin.state_dict(), strict=True)
    with pytest.raises(core.NotCalibratedError):
        model(x)
    torch.testing.assert_close(calibrated(model, x)(x), twin.eval()(x), atol=0.02, rtol=0)


def test_a_4_bit_checkpoint_does_not_load_into_an_8_bit_model_until_the_remedy_is_followed():
    state, model = calibrated(cnn(4), images()).state_dict(), cnn(8)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(core.ConfigError, match=r"conv\.weight_quant: .*bits=4.*bits=8") as caught:
        model.load_state_dict(state, strict=False)
    assert same_state(model.state_dict(), before)
    model.load_state_dict(eval(caught.value.remedy.split("`")[1], {"state": state}))
    assert torch.equal(model.conv.weight, state["conv.weight"])


@pytest.mark.parametrize(
    "other",
    [Int(4, signed=True), Int(4, rounding="floor"), po2(4), Int(4, scale=AbsMax()), Int(4, scale=Fixed(1)), Binary()],
)
def test_any_other_format_is_refused(other):
    with pytest.raises(core.ConfigError, match="checkpoint was saved with"):
        QuantReLU(other).load_state_dict(QuantReLU(Int(4)).state_dict())


def test_another_start_for_a_learned_scale_is_no_other_format():
    source, model = calibrated(QuantReLU(), images()), QuantReLU(Int(8, scale=Learned(AbsMax(), warmup=5)))
    model.load_state_dict(source.state_dict())
    x = images()
    assert torch.equal(model.eval()(x), source(x))


def test_newer_damaged_and_partial_state_is_reported():
    state = QuantReLU().state_dict()
    newer = json.loads(bytes(state["act_quant.format"].tolist())) | {"version": 99}
    for text, message in ((json.dumps(newer), "Upgrade"), ("{", "cannot be read")):
        with pytest.raises(core.ConfigError, match=message):
            QuantReLU().load_state_dict(state | {"act_quant.format": torch.tensor(list(text.encode()))})
    del state["act_quant.scale"]
    with pytest.raises(RuntimeError, match=r"Missing.*act_quant\.scale"):
        QuantReLU().load_state_dict(state)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: core.calibrate(model, [images()], progress=False),
        lambda model: model.load_state_dict(calibrated(cnn(), images()).state_dict()),
        lambda model: model.load_state_dict({k: v for k, v in cnn().state_dict().items() if "_quant." not in k}),
    ],
)
def test_an_optimizer_built_earlier_still_trains_every_parameter(change):
    model = cnn()
    optimizer = torch.optim.Adam(model.parameters())
    change(model)
    before = copy.deepcopy(dict(model.named_parameters()))
    train(model, [images()], optimizer)
    assert [name for name, value in model.named_parameters() if torch.equal(value, before[name])] == []


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        lambda model: through_file(model, weights_only=False),
        lambda model: loaded(through_file(model.state_dict(), weights_only=True)),
        lambda model: loaded(safetensors.torch.load(safetensors.torch.save(model.state_dict()))),
    ],
    ids=["deepcopy", "pickle", "weights_only", "safetensors"],
)
def test_round_trips(again, steps):
    model, x = train(cnn(), [images()] * steps), images()
    twin = again(model)
    assert same_state(twin.state_dict(), model.state_dict())
    assert twin.act.act_quant.calibrated == (steps > 0)
    assert torch.equal(twin(x), model(x))


def test_a_partial_load_keeps_the_scales_and_reports_them_missing():
    model, x = calibrated(cnn(), images()), images()
    before = model(x)
    result = model.load_state_dict({"head.bias": model.head.bias.detach()}, strict=False)
    assert "act.act_quant.scale" in result.missing_keys
    assert torch.equal(model(x), before)


def test_a_shared_quantizer_survives_safetensors(tmp_path):
    def build():
        first = QuantReLU()
        return nn.Sequential(first, QuantLinear(6, 2, input_quant=first.act_quant))

    model, twin, x = calibrated(build(), images()), build(), images()
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(twin, tmp_path / "model")
    twin[1].load_state_dict(model[1].state_dict())
    assert torch.equal(twin.eval()(x), model(x))


def test_averages_of_state_dicts():
    model, x = cnn(), images()
    average = copy.deepcopy(model).eval()
    state = train(model, [x]).state_dict()
    for value, new in zip(average.state_dict().values(), state.values(), strict=True):
        value.copy_(0.999 * value + 0.001 * new)
    assert average.act.act_quant.calibrated
    average.load_state_dict({key: 0.9 * value + 0.1 * value for key, value in state.items()})
    assert torch.equal(average(x), model.eval()(x))


def test_gradient_checkpointing_changes_neither_scales_nor_gradients():
    plain = train(cnn(power_of_two=False), [images()])
    plain.zero_grad()
    checkpointed, x = copy.deepcopy(plain), 5 * images()
    plain(x).sum().backward()
    torch.utils.checkpoint.checkpoint(checkpointed, x, use_reentrant=False).sum().backward()
    assert same_state(checkpointed.state_dict(), plain.state_dict())
    assert torch.equal(checkpointed.head.weight.grad, plain.head.weight.grad)


def test_a_moving_average_of_the_model_can_be_evaluated():
    model, x = cnn(), images()
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(train(model, [x]))
    assert torch.equal(average.eval()(x), model.eval()(x))
