import itertools

import pytest
import torch
from models import Lambda, fixed, images, snapshot
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import core
from core.nn import QuantConv2d, QuantIdentity, QuantLayer, QuantLinear, QuantReLU
from core.quant import Binary, Fixed, Int, IntBias


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def test_formats_and_costs_before_training():
    model = nn.Sequential(
        QuantConv2d(
            2, 4, 3, groups=2, weight_quant=Int(3, per_channel=True), bias_quant=IntBias(16), input_quant=Int(8)
        ),
        nn.BatchNorm2d(4),
        QuantReLU(Int(2)),
        nn.Flatten(),
        QuantLinear(64, 5, weight_quant=Binary(), output_quant=Int(6)),
        nn.Linear(5, 2, bias=False),
    )
    x = images(3)
    before = snapshot(model)
    found = core.summary(model, x)
    assert snapshot(model) == before
    assert [(x.name, x.input, x.weight, x.size_bits, x.products, x.bit_operations) for x in found.layers] == [
        ("0", "int8", "int3 per channel", 36 * 3 + 4 * 16, 64 * 9, 64 * 9 * 8 * 3),
        ("1", "sums", "float32", 8 * 32, 0, 0),
        ("2", "float32", "", 0, 0, 0),
        ("4", "uint2", "binary", 320 + 5 * 32, 320, 320 * 2),
        ("5", "int6", "float32", 10 * 32, 10, 10 * 6 * 32),
    ]
    assert [x.output for x in found.layers[1:]] == ["float32", "uint2", "int6", "float32"]
    assert (found.size_bits, found.float_size_bits, found.bit_operations) == (1228, 383 * 32, 16384)
    assert "1,228 bits, 10.0% of float32's" in str(found)
    assert "13,824" in str(found)


@pytest.mark.parametrize("source", [fixed(1.0, 2), fixed(1.0, 2, signed=False), Binary(), Int(2, symmetric=False)])
def test_the_accumulator_is_the_narrowest_that_holds_every_sum(source):
    for _ in range(4):
        layer = QuantLinear(3, 2, input_quant=source, weight_quant=Int(4, symmetric=False), bias_quant=IntBias())
        core.calibrate(layer, [torch.randn(50, 3)], progress=False)
        grid, weight = layer.eval().input_quant(torch.zeros(1, 3)).grid, layer.quant_weight()
        zero = 0 if grid.zero_point is None else int(grid.zero_point)
        inputs = torch.tensor(list(itertools.product(range(grid.min_code - zero, grid.max_code - zero + 1), repeat=3)))
        products = inputs @ (weight.codes() - weight.zero_point.long()).T
        sums = torch.cat([products, products + layer.quant_bias().codes()])
        needed = next(
            bits for bits in range(1, 33) if -(2 ** (bits - 1)) <= sums.min() and sums.max() < 2 ** (bits - 1)
        )
        assert core.summary(layer).layers[0].accumulator_bits == needed


def test_shared_and_loose_parameters_count_once():
    model = Lambda(
        lambda m, x: m.fc(m.fc(x)) * m.gain, fc=QuantLinear(4, 4, bias=False), gain=nn.Parameter(torch.ones(4))
    )
    found = core.summary(model, torch.randn(1, 4))
    assert [(x.size_bits, x.products) for x in found.layers] == [(128, 16), (0, 16)]
    assert found.size_bits == 128 + 4 * 32


def test_computed_weights_a_finer_bias_and_an_input_without_a_batch():
    layer = QuantLinear(4, 1, input_quant=fixed(1.0, 2), weight_quant=fixed(1.0, 4), bias_quant=fixed(1 / 16))
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([0.5])
    prune.l1_unstructured(layer, "weight", 2)
    (found,) = core.summary(layer, torch.randn(4)).layers
    assert (found.size_bits, found.products) == (4 * 4 + 8, 4)
    assert found.accumulator_bits == 9  # the lowest sum is -2 * (3 + 4) * 16


def test_a_layer_of_the_users_own_in_all_three_verbs(tmp_path):
    class Gain(QuantLayer):
        def __init__(self):
            super().__init__(input_quant=fixed(1.0))
            self.weight = nn.Parameter(torch.tensor([1.25, -1.0]))
            self.weight_quant = fixed(1.0, 2)

        def compute(self, x):
            return x.value * self.weight_quant(self.weight).value

    model, x = nn.Sequential(Gain()), torch.tensor([[4.0, 0.0]])
    assert [(each.weight, each.size_bits) for each in core.summary(model, x).layers] == [("int2", 4)]
    core.save_integers(model, x, tmp_path / "net")
    assert load_file(tmp_path / "net")["0.weight"].tolist() == [1, -1]
    core.write_report(model, x, tmp_path / "page")
    assert "Own error 20.00%" in (tmp_path / "page").read_text()


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>[red]", QuantIdentity())
    found = core.summary(model, torch.randn(1, 4))
    assert "<b>[red]" in str(found)
    assert "&lt;b&gt;[red]</td>" in found._repr_html_()


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(4, 4, 1), (3, 2, 1), (2, 3, 1), (4, 2, 2), (5, 4, 2)])
def test_the_accumulator_of_a_transposed_convolution_holds_its_worst_sum_and_no_more(kernel, stride, dilation):
    formats = {"input_quant": Int(8, signed=False, scale=Fixed(1.0)), "weight_quant": Int(8, scale=Fixed(1.0))}
    layer = core.nn.QuantConvTranspose2d(4, 1, kernel, stride, bias=False, dilation=dilation, **formats)
    layer.weight.data.random_(0, 128)
    x = torch.full((1, 4, 9, 9), 255.0)
    assert core.summary(layer, x).layers[-1].accumulator_bits == int(layer(x).detach().max()).bit_length() + 1


def test_products_of_a_constant_input_do_not_depend_on_the_batch():
    class Queries(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.queries = core.nn.QuantLinear(4, 4), torch.nn.Parameter(torch.randn(10, 4))

        def forward(self, x):
            return x @ self.fc(self.queries).T

    assert [core.summary(Queries(), torch.randn(count, 4)).layers[0].products for count in (1, 8)] == [160, 160]
