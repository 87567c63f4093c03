import copy
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from models import on_grid
from torch import nn
from torch.utils import _pytree as pytree

import core
from core import Grid, QuantTensor
from core.nn import QuantIdentity
from core.quant import Binary, Fixed, Int


def per_tensor():
    return on_grid(torch.randn(2, 3, 4, 4), 0.25, bits=4)


def per_channel():
    spec = Int(4, per_channel=True, symmetric=False, scale=Fixed([0.25, 0.3, 0.7], zero_point=5))
    return QuantIdentity(spec, channels=3, return_quant_tensor=True)(torch.randn(2, 3, 4, 4))


KEEP_THE_GRID = {
    "view": lambda x: x.view(2, -1),
    "view_by_size": lambda x: x.view(x.size(0), x.shape[1], -1),
    "reshape": lambda x: torch.reshape(x, (6, 16)),
    "flatten": nn.Flatten(),
    "permute": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "transpose": lambda x: x[0, 0].T,
    "unsqueeze": lambda x: x.unsqueeze(1).expand(-1, 2, -1, -1, -1),
    "index": lambda x: x[1, 2],
    "slice": lambda x: x[:, 1:, ::2],
    "mask": lambda x: x[x > 0],
    "gather": lambda x: x[:, torch.tensor([2, 0])],
    "chunk": lambda x: x.chunk(3, 1)[2],
    "iterate": lambda x: [*x][1],
    "relu": torch.relu,
    "relu_in_place_option": nn.ReLU(inplace=True),
    "max_pool": nn.MaxPool2d(2),
    "max_pool_with_indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "pad": nn.ZeroPad2d((0, 1, 2, 0)),
    "reflect": nn.ReflectionPad2d(1),
    "upsample": nn.Upsample(scale_factor=2),
    "dropout": nn.Dropout().eval(),
    "detach": lambda x: x.detach().clone().to("cpu"),
}
LEAVE_THE_GRID = {
    "mean": lambda x: x.mean(),
    "mean_over": lambda x: torch.mean(x, dim=(2, 3)),
    "pad_with_a_number": nn.ConstantPad2d(1, 0.1),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "format": lambda x: torch.tensor(float(f"{x[0, 0, 0, 0]:.2f}")),
    "sigmoid": torch.sigmoid,
    "add_number": lambda x: 0.1 + x,
    "subtract_from_number": lambda x: 1 - x,
    "add_tensor": lambda x: torch.ones(4) + x,
    "divide": lambda x: x / 3,
    "power": lambda x: x**2,
    "matmul": lambda x: x @ torch.eye(4),
    "compare": lambda x: x == 0,
    "alpha": lambda x: torch.add(x, x, alpha=0.3),
    "cat_with_tensor": lambda x: torch.cat([x, torch.ones(1, 3, 4, 4)]),
    "to_integer": lambda x: x.to(torch.int32),
    "batch_norm": nn.BatchNorm2d(3),
    "hardtanh_in_place_option": nn.Hardtanh(-0.1, 0.1, inplace=True),
}


@pytest.mark.parametrize("make", [per_tensor, per_channel])
@pytest.mark.parametrize("name", KEEP_THE_GRID)
def test_operations_that_keep_the_grid(name, make):
    x, operation = make(), KEEP_THE_GRID[name]
    before = x.value.clone()
    y = operation(x)
    assert isinstance(y, QuantTensor)
    assert y.is_valid
    assert y.bit_width == 4
    assert torch.equal(y.value, operation(before.clone()))
    assert torch.equal((y.codes() - y.zero_point) * y.scale, y.value)
    assert torch.equal(x.value, before)


@pytest.mark.parametrize("name", LEAVE_THE_GRID)
def test_all_else_sees_the_plain_value(name):
    x, operation = per_tensor(), LEAVE_THE_GRID[name]
    y = operation(x)
    assert type(y) is torch.Tensor
    assert torch.equal(y, operation(x.value.clone()))
    assert x.is_valid


def test_dropout_in_training_keeps_or_clears_each_code():
    x = per_tensor()
    y = nn.Dropout(0.3)(x)
    assert y.is_valid
    assert torch.allclose(y.scale, x.scale / 0.7)
    assert torch.equal(y.codes(), x.codes() * (y.value != 0))
    assert not torch.equal(y.codes(), x.codes())


def test_pooling_across_scales_leaves_the_grid():
    assert type(F.max_pool2d(per_channel().permute(0, 2, 3, 1), 2)) is torch.Tensor


FORMATS = st.tuples(st.integers(2, 6), st.booleans(), st.sampled_from([0.125, 0.25, 0.5, 2.0]))


@given(FORMATS, FORMATS, st.sampled_from([operator.add, operator.sub, operator.mul, lambda a, b: torch.cat([a, b])]))
def test_arithmetic_gives_the_narrowest_grid_that_holds_every_result(first, second, operation):
    a, b = (
        on_grid(torch.arange(-64, 65) * scale, scale, bits, signed=signed) for bits, signed, scale in (first, second)
    )
    result = operation(a[:, None].expand(-1, 129), b[None].expand(129, -1))
    steps = (result.value / result.scale).round().long()
    assert torch.equal(result.codes(), steps)
    assert torch.equal(steps * result.scale, result.value)
    low, high, fewer = int(steps.min()), int(steps.max()), result.bit_width - 1
    assert result.signed == (low < 0)
    assert (low < -(2 ** (fewer - 1)) or high >= 2 ** (fewer - 1)) if result.signed else high >= 2**fewer


def test_scales_without_a_common_grid_give_a_plain_tensor():
    a, b = on_grid([1.0], 0.3), on_grid([1.0], 0.7)
    assert type(a + b) is type(torch.cat([a, b])) is torch.Tensor
    assert (a * b).is_valid
    assert (a + on_grid([2.0], 0.3)).codes().tolist() == [10]


def test_numbers_negation_and_sum():
    x = on_grid([-2.0, 1.75], 0.25, bits=4)
    assert ((x * 3).scale, (x * 3).codes().tolist()) == (0.75, [-8, 7])
    assert ((-x).bit_width, (-x).codes().tolist()) == (5, [8, -7])
    assert sum([x, x, x]).codes().tolist() == [-24, 21]


def test_cat_along_channels_keeps_each_scale():
    joined = torch.cat([per_channel(), per_tensor()], dim=1)
    assert joined.is_valid
    assert joined.scale.flatten().tolist() == pytest.approx([0.25, 0.3, 0.7, 0.25, 0.25, 0.25])


def test_relu_of_a_binary_tensor_is_zero_or_one():
    y = QuantIdentity(Binary(), return_quant_tensor=True)(torch.tensor([-1.0, 2.0])).relu()
    assert (y.is_valid, y.codes().tolist(), y.signed) == (True, [0, 1], False)


def test_augmented_assignment_leaves_no_stale_scale():
    x = original = on_grid([1.0], 0.5)
    x += on_grid([0.25], 0.25)
    assert (x.scale, x.codes().tolist(), original.value.tolist()) == (0.25, [5], [1.0])


@pytest.mark.parametrize(
    "change", [lambda x: x.add_(1), torch.relu_, lambda x: operator.setitem(x, 0, 1.0), lambda x: torch.neg(x, out=x)]
)
def test_in_place_changes_are_refused(change):
    x = on_grid([1.0], 0.5)
    with pytest.raises(core.UnsupportedError, match="out-of-place"):
        change(x)
    assert x.value.tolist() == [1.0]


@pytest.mark.parametrize("value", [0.3, 4.0, float("nan")])
def test_values_off_the_grid_are_not_valid(value):
    assert not QuantTensor(torch.tensor([0.5, value]), Grid(scale=torch.tensor(0.5), bits=4)).is_valid


def test_nan_has_no_code():
    with pytest.raises(core.UnsupportedError, match="NaN"):
        on_grid([float("nan")], 0.5).codes()


@pytest.mark.parametrize("make", [per_tensor, per_channel])
@pytest.mark.parametrize(
    "again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: pytree.tree_map(torch.clone, x)]
)
def test_copies(make, again):
    x = make()
    assert torch.equal(again(x).codes(), x.codes())


def test_gradients_flow_through_operations():
    x = torch.tensor([0.5, -0.5], requires_grad=True)
    (on_grid(x, 0.25).relu() * 3).sum().backward()
    assert x.grad.tolist() == [3, 0]
