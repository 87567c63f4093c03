"""Zeros, bad data, other float types and other memory layouts, in what `core.quantize` builds for each target."""

import copy

import pytest
import torch
from hard_networks import (
    FLOAT_SCALES,
    assert_exports,
    assert_names,
    assert_same,
    conv,
    each_target,
    outputs_of,
    quantized,
    small_cnn,
)
from models import images
from torch import nn

import core
from core.quant import Quantizer


def assert_finite_gradients(model, x):
    model(x).float().square().mean().backward()
    assert model.conv.weight.grad.any()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@each_target
@pytest.mark.parametrize("rows", [slice(1), slice(None)], ids=["channel", "tensor"])
def test_an_integer_bias_survives_zero_weights(rows, target):
    model, x = nn.Sequential(conv(), nn.ReLU()).eval(), images()
    model[0].weight.data[rows] = 0
    model[0].bias.data.fill_(0.5)
    result = quantized(model, target, x)
    assert result.get_submodule("0").bias_quant is not None
    (found,) = outputs_of(core.export(result, target).model, target, x)
    torch.testing.assert_close(found, result(x), rtol=0, atol=1e-6 if target in FLOAT_SCALES else 0)
    for y in (found, result.half()(x.half()).float()):
        assert y.isfinite().all()
        assert (y[:, rows] - 0.5).abs().max() < 0.01


@each_target
def test_calibrating_on_zeros_gives_a_finite_file_that_keeps_the_biases(target):
    model, x = small_cnn(), torch.zeros(4, 2, 6, 6)
    result = quantized(model, target, x)
    (found,) = outputs_of(core.export(result, target).model, target, x)
    torch.testing.assert_close(found, result(x), rtol=0, atol=1e-6 if target in FLOAT_SCALES else 0)
    torch.testing.assert_close(found, model(x), rtol=0, atol=0.01)


@each_target
@pytest.mark.parametrize("verb", [core.calibrate, core.ptq.optimize], ids=["calibrate", "optimize"])
def test_bad_calibration_data_raises_and_keeps_the_earlier_scales(verb, target):
    x = images()
    model = quantized(small_cnn(), target, x)
    state, expected = copy.deepcopy(model.state_dict()), model(x)
    for value, cause in ((torch.nan, "NaN"), (torch.inf, "infinity"), (-torch.inf, "infinity"), (None, "no data")):
        spoilt = images()
        spoilt[3, 1, 2, 2] = value or 0
        with pytest.raises(core.CalibrationError, match=cause) as caught:
            verb(model, [] if value is None else [9 * images(), spoilt], progress=False)
        assert caught.value.layer
        assert caught.value.remedy
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(model(x), expected)


@each_target
def test_an_empty_batch_gives_an_empty_output_and_changes_no_statistic(target):
    def statistics():
        of_no_data = ("num_batches_tracked", ".weight_quant.", ".bias_quant.")
        return {key: x.clone() for key, x in model.state_dict().items() if not any(part in key for part in of_no_data)}

    model = core.quantize(small_cnn(), target, images(1)).train()
    for _ in range(2):  # before any data, and in the middle of warm-up
        before = statistics()
        assert model(images(0)).shape == (0, 3)
        torch.testing.assert_close(statistics(), before, rtol=0, atol=0)
        model(images())
    assert model.eval()(images(0)).shape == core.export(model, target, verify=False).run(images(0)).shape == (0, 3)


def codes(model, x):
    """Those of each activation, in the order of the calls."""
    found = {}
    hooks = [
        module.register_forward_hook(lambda _, __, y, name=name: found.update({name: y.codes()}))
        for name, module in model.named_modules()
        if isinstance(module, Quantizer) and name.endswith(("input_quant", "act_quant", "output_quant"))
    ]
    model(x)
    for hook in hooks:
        hook.remove()
    assert len(found) >= 2
    return found


@each_target
def test_autocast_changes_no_code(target):
    x = images(64)
    model = quantized(small_cnn(), target, x)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = codes(model, x)
        assert_finite_gradients(copy.deepcopy(model).train(), x)
    torch.testing.assert_close(found, codes(model, x), rtol=0, atol=0)


@each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_layers_give_the_codes_of_their_float32_copies(dtype, target):
    """Layer by layer, since such a model rounds the float tensors between its layers to 16 bits."""
    x = images(64).to(dtype)
    model, calls = quantized(small_cnn(), target, x.float()).to(dtype), {}
    wide = copy.deepcopy(model).float()
    for name in ("conv", "act", "head"):
        model.get_submodule(name).register_forward_hook(lambda _, a, y, name=name: calls.update({name: (a[0], y)}))
    model(x)
    for name, (given, found) in calls.items():
        expected = wide.get_submodule(name)(given.float())
        assert found.dtype == dtype
        if name == "act":
            assert torch.equal(found.codes(), expected.codes())
        else:
            assert torch.equal(found, expected.to(dtype))


@each_target
def test_float64_gives_the_codes_of_float64_arithmetic(target):
    model = quantized(small_cnn(), target, images()).double()
    entry = model.conv.input_quant(images(1).double())
    scale, steps = entry.scale.detach().double(), torch.arange(-36, 36).view(1, 2, 6, 6)
    for offset, rounded in ((0.5 - 1e-9, steps), (0.5 + 1e-9, steps + 1)):  # float32 cannot tell the two apart
        found = codes(model, (steps.double() + offset) * scale)["conv.input_quant"]
        assert torch.equal(found - entry.zero_point, rounded + 0 * entry.zero_point)


@each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_float_types_train_and_are_not_exported_as_float32(dtype, target):
    model, x = core.quantize(small_cnn(), target, images(1)).to(dtype).train(), images().to(dtype)
    assert_finite_gradients(model, x)
    assert model.eval()(x).dtype == dtype
    with pytest.raises(core.CoreError) as caught:
        core.export(model, target, x)
    assert_names(caught.value, "conv.weight", "float32")


LAYOUTS = [
    lambda x: x.to(memory_format=torch.channels_last),
    lambda x: x.repeat(1, 1, 1, 2)[..., ::2].mT,
    lambda x: x[:, :1].expand(-1, 2, -1, -1),
]


@each_target
def test_memory_layout_changes_no_scale_no_output_and_no_file(target):
    model, exact = small_cnn(), target not in FLOAT_SCALES
    for layout in LAYOUTS:
        x = layout(images())
        assert not x.is_contiguous()
        result, plain = quantized(model, target, x), quantized(model, target, x.contiguous())
        torch.testing.assert_close(result.state_dict(), plain.state_dict())
        assert_same(result(x), plain(x.contiguous()), exact)
    x = LAYOUTS[0](images())
    assert_exports(result.to(memory_format=torch.channels_last), target, x)
    assert_same(result(x), plain(x.contiguous()), exact)
