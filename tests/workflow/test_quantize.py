"""`core.quantize`: what it returns, and what it leaves alone. The files are tested in test_quantize_targets.py."""

import copy

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from float_networks import Residual, settled
from models import Lambda, calibrated, images, round_trip, snapshot, sqnr, varying
from torch import nn
from toy_target import ToyManager

import core
from core.nn import QuantLinear, QuantReLU
from core.quant import Binary, Int, IntBias, Quantizer, Recipe

TARGETS = ["standard", "finn", "qonnx", "hls4ml"]


def quantized(model, target="standard", **options):
    return core.quantize(model, target, images(1), check=False, **options)


def quantizers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Quantizer)}


@pytest.mark.parametrize("target", TARGETS)
def test_with_enough_bits_it_computes_what_the_float_model_does(target):
    model, x = settled(Residual()), images(32)
    result = calibrated(quantized(model, target, weight_bits=12, act_bits=12), x)
    assert type(result(x)) is torch.Tensor
    assert 35 < sqnr(varying(result(x)), varying(model(x))) < 80


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_model_is_untouched(fails):
    model, x = settled(Residual()).train(), images(2)
    model.blocks[0].eval()
    model.stem.register_forward_hook(lambda layer, args, y: y.sin() if fails else None)
    before = snapshot(model)
    if fails:
        with pytest.raises(core.UnsupportedError, match="sin"):
            core.quantize(model, "finn", x)
    else:
        result = core.quantize(model, "standard", x, check=False)
        assert [each.training for each in (result, result.blocks[0].conv1, result.blocks[1].conv1)] == [
            True,
            False,
            True,
        ]
        assert not {x.data_ptr() for x in result.parameters()} & {x.data_ptr() for x in model.parameters()}
    assert snapshot(model) == before


def test_parameters_keep_their_names():
    model = Residual()
    names = set(dict(model.named_parameters()))
    own = lambda result: {name for name, _ in result.named_parameters() if "_quant." not in name}  # noqa: E731
    assert own(quantized(model, "finn")) == own(quantized(model, fold_batch_norm=False)) == names
    folded = {name.replace("bn", "conv") for name in names}
    assert own(quantized(model)) == folded
    quantized(model, "finn").load_state_dict(model.state_dict(), strict=True)


def test_each_call_site_has_its_own_quantizer_and_each_bias_is_an_integer():
    result = calibrated(quantized(settled(Residual())), images(32))
    block = result.blocks[0]
    assert type(block.relu) is type(block.relu_2) is QuantReLU
    assert block.relu.act_quant.scale != block.relu_2.act_quant.scale
    calls = {getattr(node.target, "__name__", node.target) for node in result.graph.nodes if node.op != "call_module"}
    assert not calls & {"relu", "relu6", "cat", "add", "avg_pool2d", "max_pool2d"}
    layers = [layer for layer in result.modules() if hasattr(layer, "weight_quant")]
    assert [layer.quant_bias().bit_width for layer in layers] == [32] * 9


@pytest.mark.parametrize(("target", "bits"), [("standard", 4), ("finn", 2), ("hls4ml", 4), ("qonnx", 1)])
def test_it_trains(target, bits):
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(72, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)
    )
    result, x = quantized(model, target, weight_bits=bits, act_bits=4), images(128)
    labels, optimizer = (x[:, 0, 0].sum(1) > 0).long(), torch.optim.Adam(result.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(result(x), labels).backward()
        optimizer.step()
    assert all(p.grad is not None for p in result.parameters())
    assert (result.eval()(x).argmax(1) == labels).float().mean() > 0.9
    assert result[1].quant_weight().bit_width == bits


def test_it_is_saved_and_loaded_in_every_way(tmp_path):
    x = images(16)
    result = calibrated(quantized(settled(Residual()), weight_bits=4), x)
    torch.save(result.state_dict(), tmp_path / "state.pt")
    safetensors.torch.save_file(result.state_dict(), tmp_path / "state.safetensors")
    twins = [round_trip(result), copy.deepcopy(result)]
    for state in (torch.load(tmp_path / "state.pt"), safetensors.torch.load_file(tmp_path / "state.safetensors")):
        twins.append(quantized(Residual().eval(), weight_bits=4))
        twins[-1].load_state_dict(state)
    for twin in twins:
        assert torch.equal(twin(x), result(x))
        assert not torch.equal(twin.train()(x), twin(x))  # dropout still follows the mode


def test_overrides():
    overrides = {
        "*.weight_quant": Int(4),
        "stem.weight_quant": Binary(),
        "blocks.0.*.act_quant": Int(5),
        "fc.output_quant": Int(6),
        "left.weight_quant": None,
        "blocks.1.relu.act_quant": None,
        "avg_pool2d.output_quant": Int(3, per_channel=True),
        "right.bias_quant": IntBias(16),
    }
    result = calibrated(quantized(settled(Residual()), overrides=overrides), images())
    bits = {name: each.description()["bits"] for name, each in quantizers(result).items()}
    expected = {"stem.weight_quant": 1, "right.weight_quant": 4, "blocks.0.relu_2.act_quant": 5, "fc.output_quant": 6}
    assert bits.items() >= (expected | {"right.bias_quant": 16, "stem.input_quant": 8}).items()
    assert not result.avg_pool2d.output_quant.form.signed
    # These biases have no accumulator grid any more.
    assert not {"left.bias_quant", "blocks.1.conv2.bias_quant", "fc.bias_quant"} & set(bits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"stem.weights_quant": Int(4)}}, "matches no quantizer.\n.*stem.weight_quant"),
        ({"overrides": {"stem.weight_quant": 4}}, "a spec"),
        ({"overrides": [Int(4)]}, "a dict"),
        ({"overrides": {"stem.weight_quant": IntBias()}}, "^stem.weight_quant: IntBias"),
        ({"weight_bits": 0}, "`weight_bits` cannot be 0"),
        ({"act_bits": 2.5}, "`act_bits`"),
        ({"fold_batch_norm": "yes"}, "True or False"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(core.ConfigError, match=message):
        quantized(Lambda(lambda m, x: m.stem(x), stem=nn.Conv2d(2, 2, 1)), **options)


def test_emptying_a_slot_that_is_empty_raises():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))  # the ReLU quantizes the last layer's input
    with pytest.raises(core.ConfigError, match="matches no quantizer"):
        quantized(model, overrides={"2.input_quant": None})


def test_models_and_targets_that_do_not_fit_raise():
    with pytest.raises(core.ConfigError, match=r"^1: it is already quantized"):
        quantized(nn.Sequential(nn.ReLU(), QuantLinear(6, 2)))
    with pytest.raises(core.UnsupportedError, match="no layer to quantize"):
        quantized(nn.Sequential(nn.ReLU()))
    with pytest.raises(core.UnsupportedError, match="'toy' does not say how"):
        quantized(nn.Linear(6, 2), ToyManager)


def test_a_vendors_recipe():
    class Vendor(ToyManager):
        recipe = Recipe(weight=Int(8, power_of_two=True), activation=Int(8, power_of_two=True))

    x = torch.randn(8, 6)
    model = settled(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)))
    result = calibrated(core.quantize(model, Vendor, x), x)
    assert result[0].quant_weight().scale.shape == ()
    assert core.export(result, Vendor).verification.exact


def test_what_stays_in_float_is_named():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.Conv3d(1, 1, 1), Lambda(lambda m, x: m.w.weight @ x, w=nn.Linear(6, 6))
    )
    with pytest.warns(UserWarning, match="the weights of 2.matmul stay in float"):
        quantized(model)


def test_training_code_that_cannot_be_recorded_leaves_a_model_for_eval_mode():
    model = Lambda(lambda m, x: x if m.training and torch.rand(()) < 0.1 else m.fc(x), fc=nn.Linear(6, 6))
    with pytest.warns(UserWarning, match=r"only in eval mode.*test_quantize.py, line \d+"):
        result = quantized(model)
    x = images()
    assert sqnr(calibrated(result, x)(x), model.eval()(x)) > 30
    with pytest.raises(core.TraceError, match="only in eval mode"):
        result.train()(x)
