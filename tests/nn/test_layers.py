import numpy as np
import pytest
import torch
from models import calibrated, cnn, fixed, images, on_grid, po2
from torch import nn

import core
from core import QuantTensor
from core import nn as qnn
from core.quant import Binary, Int, IntBias

SHAPES = {"Linear": (2, 3, 4), "Conv1d": (2, 4, 9), "MaxPool1d": (2, 4, 9)}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Linear", (4, 5), {}),
        ("Conv1d", (4, 6, 3, 2, 1), {"padding_mode": "circular"}),
        ("Conv2d", (4, 6, 2), {"padding": "same"}),
        (
            "Conv2d",
            (4, 6, (3, 2)),
            {"padding": 2, "padding_mode": "reflect", "dilation": 2, "groups": 2, "bias": False},
        ),
    ],
)
def test_matrix_layers_equal_torch_on_the_quantized_weights(name, args, options):
    layer, twin = getattr(qnn, f"Quant{name}")(*args, **options), getattr(nn, name)(*args, **options)
    assert isinstance(layer, type(twin))
    layer.load_state_dict(twin.state_dict())
    x = torch.randn(SHAPES.get(name, (2, 4, 7, 7)))
    assert not torch.equal(layer(x), twin(x))
    twin.weight.data = layer.quant_weight().value
    assert torch.equal(layer(x), twin(x))


@pytest.mark.parametrize(
    ("name", "args", "options", "keeps_grid"),
    [
        ("MaxPool1d", (2,), {"ceil_mode": True}, True),
        ("MaxPool2d", (3, 2, 1, 2), {}, True),
        ("AvgPool2d", (3,), {"padding": 1}, True),
        ("AvgPool2d", (2,), {"ceil_mode": True, "divisor_override": 3}, True),
        ("AvgPool2d", (4,), {"ceil_mode": True}, False),
        ("AvgPool2d", (3,), {"padding": 1, "count_include_pad": False}, False),
        ("AdaptiveAvgPool2d", (1,), {}, True),
        ("AdaptiveAvgPool2d", ((2, None),), {}, True),
        ("AdaptiveAvgPool2d", (4,), {}, False),
    ],
)
def test_pools_equal_torch(name, args, options, keeps_grid):
    x = on_grid(torch.randn(SHAPES.get(name, (2, 4, 6, 6))), 0.3, bits=4)
    y = getattr(qnn, f"Quant{name}")(*args, **options, return_quant_tensor=True)(x)
    assert isinstance(y, QuantTensor) == keeps_grid
    assert not keeps_grid or y.is_valid
    torch.testing.assert_close(y.value if keeps_grid else y, getattr(nn, name)(*args, **options)(x.value))


@pytest.mark.parametrize(
    ("build", "function"),
    [
        (qnn.QuantIdentity, lambda x: x),
        (qnn.QuantReLU, torch.relu),
        (qnn.QuantSigmoid, torch.sigmoid),
        (qnn.QuantTanh, torch.tanh),
        (lambda spec: qnn.QuantHardTanh(spec, min_val=-0.5, max_val=2), lambda x: x.clamp(-0.5, 2)),
        (lambda spec: qnn.QuantActivation(nn.LeakyReLU(0.5, inplace=True), spec), lambda x: x.maximum(x / 2)),
        (lambda spec: qnn.QuantActivation(torch.sin, spec), torch.sin),
    ],
)
def test_activations_quantize_after_their_function(build, function):
    x = torch.randn(200)
    expected = function(x)
    assert torch.equal(build(fixed(1 / 16))(x), (expected * 16).round() / 16)
    assert torch.equal(build(None)(x), expected)


def test_a_network_equals_integer_arithmetic_in_numpy():
    model, x = calibrated(cnn(8), images()), images()
    model.head.return_quant_tensor = True
    result, first = model(x), model.inp(x)
    windows = np.lib.stride_tricks.sliding_window_view(first.codes().numpy(), (3, 3), axis=(2, 3))
    sums = np.einsum("nchwij,ocij->nohw", windows, model.conv.quant_weight().codes().numpy())
    sums += model.conv.quant_bias().codes().numpy()[:, None, None]
    shift = int(torch.log2(model[:3](x).scale / (first.scale * model.conv.quant_weight().scale)))
    codes = ((sums + (1 << shift - 1) - 1 + ((sums >> shift) & 1)) >> shift).clip(0, 255)  # ties to even
    logits = (
        codes.reshape(8, -1) @ model.head.quant_weight().codes().numpy().T + model.head.quant_bias().codes().numpy()
    )
    assert np.array_equal(result.codes().numpy(), logits)


def test_the_accumulator_is_wide_enough_and_no_wider():
    layer = qnn.QuantConv1d(4, 2, 2, bias=False, weight_quant=Int(4, per_channel=True), return_quant_tensor=True)
    layer.weight.data = torch.tensor([1.0, -3.0])[:, None, None].expand(2, 4, 2)
    y = layer(on_grid(torch.full((1, 4, 2), 99.0), 1.0, bits=4, signed=False))
    assert (y.codes().flatten().tolist(), y.bit_width, y.is_valid) == ([840, -840], 11, True)


def test_plain_tensors_come_out_unless_asked_and_on_a_grid():
    x = on_grid(torch.randn(2, 3), 0.25)
    assert type(qnn.QuantLinear(3, 3, output_quant=Int(8))(x)) is torch.Tensor
    assert type(qnn.QuantLinear(3, 3, return_quant_tensor=True)(x)) is torch.Tensor  # a float bias
    assert qnn.QuantLinear(3, 3, bias_quant=po2(), weight_quant=po2(), return_quant_tensor=True)(x).is_valid


@pytest.mark.parametrize("power_of_two", [False, True])
def test_the_weight_scale_widens_for_a_large_bias(power_of_two):
    layer = qnn.QuantLinear(
        2, 2, weight_quant=Int(8, per_channel=True, power_of_two=power_of_two), bias_quant=IntBias(8)
    )
    layer.bias.data = torch.tensor([100.0, 0.0])
    before, x = layer.quant_weight().scale, on_grid(torch.zeros(1, 2), 0.5)
    assert layer(x)[0, 0].item() == pytest.approx(100, rel=0.01)
    after = layer.quant_weight()
    assert after.scale[0] > 100 * before[0]
    assert after.scale[1] == before[1]
    assert after.grid.power_of_two == power_of_two
    assert torch.equal(layer.quant_bias().scale, 0.5 * after.scale.flatten())


def test_quant_weight_follows_the_layers_own_input_quant_after_loading():
    first, second = (qnn.QuantLinear(2, 2, input_quant=Int(8), bias_quant=IntBias(4)) for _ in range(2))
    x = torch.randn(9, 2)
    second.load_state_dict(calibrated(first, x).state_dict())
    expected = first.input_quant(x).value @ second.eval().quant_weight().value.T + second.quant_bias().value
    torch.testing.assert_close(first(x), expected)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (qnn.QuantLinear(2, 2, bias_quant=IntBias()), torch.ones(2), r"^0\.bias_quant: .*\n.*return_quant_tensor=True"),
        (qnn.QuantLinear(2, 2, bias_quant=IntBias(), weight_quant=None), torch.ones(2), r"^0: .*weight's scale"),
        (qnn.QuantReLU(Int(4, per_channel=True), channels=3), torch.ones(1, 2), r"^0\.act_quant: it has 3 scales"),
        (qnn.QuantIdentity(), torch.ones(2, dtype=torch.uint8), r"^0: .*uint8.*\n.*float"),
        (qnn.QuantEltwiseAdd(), [torch.ones(2)] * 2, r"^0: .*two tensors"),
        (qnn.QuantCat(), torch.ones(2), r"^0: .*list"),
    ],
)
def test_bad_inputs_name_the_layer(layer, x, message):
    with pytest.raises(core.ConfigError, match=message):
        nn.Sequential(layer)(x)


@pytest.mark.parametrize("training", [True, False])
def test_add_and_cat_put_their_inputs_on_one_grid(training):
    a, b = torch.randn(2, 3, 4), 10 * torch.randn(3, 1)
    add, cat = (layer(input_quant=Int(4), return_quant_tensor=True) for layer in (qnn.QuantEltwiseAdd, qnn.QuantCat))
    add(a, b), cat([a, 10 * a])
    total, joined = add.train(training)(a, b), cat.train(training)([a, 10 * a], dim=2)
    assert (total.is_valid, total.bit_width, joined.is_valid, joined.bit_width) == (True, 5, True, 4)
    shared = add.eval().input_quant
    assert torch.equal(total.value, shared(a).value + shared(b).value)
    assert joined.shape == (2, 3, 8)


def test_add_and_cat_are_plain_without_quantizers():
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    assert torch.equal(qnn.QuantEltwiseAdd()(a, b), a + b)
    assert torch.equal(qnn.QuantCat()([a, b]), torch.cat([a, b], 1))


def test_quantizers_can_be_assigned_and_shared():
    first = qnn.QuantReLU()
    second = qnn.QuantLinear(3, 3, input_quant=first.act_quant).eval()
    second.weight_quant = Int(2)
    assert second.input_quant is first.act_quant
    assert (second.quant_weight().bit_width, second.weight_quant.training) == (2, False)


@pytest.mark.parametrize("slot", ["act_quant", "weight_qaunt"])
def test_a_slot_that_the_layer_lacks_cannot_be_assigned(slot):
    with pytest.raises(core.ConfigError, match=f"no `{slot}`"):
        setattr(qnn.QuantLinear(2, 2), slot, Int(4))


def test_binary_weights_do_not_grow_for_a_bias():
    layer = qnn.QuantLinear(64, 2, weight_quant=Binary(), input_quant=fixed(1 / 64), bias_quant=IntBias(4))
    assert layer.quant_weight().scale == layer.weight.abs().mean()


def test_quant_bias_is_right_after_calibration_and_asks_after_loading():
    model = cnn()
    core.calibrate(model, [100 * images(), images()], progress=False)
    after_calibration = model.head.quant_bias().codes()
    model.eval()(images())
    assert torch.equal(model.head.quant_bias().codes(), after_calibration)
    model.load_state_dict(calibrated(cnn(), images()).state_dict())
    with pytest.raises(core.ConfigError, match="Run the model once"):
        model.head.quant_bias()


def test_a_layer_of_ones_own_gets_a_weight_quantizer_for_its_weight():
    class Gain(qnn.QuantLayer):
        def __init__(self):
            super().__init__(input_quant=fixed(0.5), return_quant_tensor=True)
            self.weight = nn.Parameter(torch.tensor([-7.0, 14.0]))
            self.weight_quant = Int(4, per_channel=True)

        def compute(self, x):
            return x * self.weight_quant(self.weight)

    y = Gain().eval()(torch.ones(1, 2))
    assert (y.codes().tolist(), y.scale.tolist()) == ([[-14, 14]], [0.5, 1.0])
