import pytest
import torch

from core import function as fn
from core.function import autograd_ste_ops, ops, ops_ste, shape

VALUES = [-2.5, -1.5, -0.7, -0.0, 0.0, 0.5, 1.5, 2.7]
LOW, HIGH = torch.tensor(-1.0), torch.tensor(1.0)
CLAMPED = [-1, -1, -0.7, 0, 0, 0.5, 1, 1]
STRAIGHT_THROUGH = {
    "round_ste": ((), [-2, -2, -1, 0, 0, 0, 2, 3]),
    "ceil_ste": ((), [-2, -1, 0, 0, 0, 1, 2, 3]),
    "floor_ste": ((), [-3, -2, -1, 0, 0, 0, 1, 2]),
    "round_to_zero_ste": ((), [-2, -1, 0, 0, 0, 0, 1, 2]),
    "binary_sign_ste": ((), [-1, -1, -1, 1, 1, 1, 1, 1]),
    "ternary_sign_ste": ((), [-1, -1, -1, 0, 0, 1, 1, 1]),
    "scalar_clamp_ste": ((-1.0, 1.0), CLAMPED),
    "scalar_clamp_min_ste": ((0.5,), [0.5] * 6 + [1.5, 2.7]),
    "tensor_clamp_ste": ((LOW, HIGH), CLAMPED),
}
PLAIN = {
    "binary_sign": ((), [-1, -1, -1, 1, 1, 1, 1, 1]),
    "identity": ((), VALUES),
    "round_to_zero": ((), [-2, -1, 0, 0, 0, 0, 1, 2]),
    "tensor_clamp": ((LOW, HIGH), CLAMPED),
    "tensor_clamp_": ((LOW, HIGH), CLAMPED),
}

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


@pytest.mark.parametrize("module", [ops, ops_ste, autograd_ste_ops, shape])
def test_every_name_is_in_the_package_and_its_submodule(module):
    assert all(getattr(fn, name) is getattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("suffix", ["", "_impl"])
@pytest.mark.parametrize("name", STRAIGHT_THROUGH)
def test_straight_through_values_and_gradients(name, suffix):
    arguments, expected = STRAIGHT_THROUGH[name]
    x, upstream = torch.tensor(VALUES, requires_grad=True), torch.randn(len(VALUES))
    y = getattr(fn, name + suffix)(x, *arguments)
    y.backward(upstream)
    assert torch.equal(y, torch.tensor(expected, dtype=torch.float32))
    assert torch.equal(x.grad, upstream)


def test_bounds_get_gradients_from_the_plain_clamp_alone():
    for clamp, expected in ((fn.tensor_clamp_ste, [[1, 1, 1], None, None]), (fn.tensor_clamp, [[0, 1, 0], 1, 1])):
        tensors = [torch.tensor(value, requires_grad=True) for value in ([-2.0, 0.0, 2.0], -1.0, 1.0)]
        clamp(*tensors).sum().backward()
        assert [None if x.grad is None else x.grad.tolist() for x in tensors] == expected


def test_abs_has_slope_one_at_zero():
    x = torch.tensor([-2.0, 0.0, 3.0], requires_grad=True)
    y = fn.abs_binary_sign_grad(x)
    y.backward(torch.tensor([1.0, 2.0, 3.0]))
    assert (y.tolist(), x.grad.tolist()) == ([2, 0, 3], [-1, 2, 3])


@pytest.mark.parametrize("prepare", [lambda f: f, torch.jit.script], ids=["eager", "scripted"])
class TestOps:
    @pytest.mark.parametrize("name", PLAIN)
    def test_values(self, name, prepare):
        arguments, expected = PLAIN[name]
        x = torch.tensor(VALUES)
        assert torch.equal(prepare(getattr(ops, name))(x, *arguments), torch.tensor(expected, dtype=torch.float32))
        assert torch.equal(x, torch.tensor(expected if name.endswith("_") else VALUES))

    @pytest.mark.parametrize(
        ("signed", "narrow", "low", "high"),
        [(True, False, -128, 127), (True, True, -127, 127), (False, False, 0, 255), (False, True, 0, 254)],
    )
    def test_integer_ranges(self, signed, narrow, low, high, prepare):
        for bits in (torch.tensor(8.0), torch.tensor(8)):
            assert prepare(ops.min_int)(signed, narrow, bits) == low
            assert prepare(ops.max_int)(signed, narrow, bits) == high


def test_integer_ranges_are_exact_at_32_bits_and_differentiable():
    assert fn.max_int(False, False, torch.tensor(32)).item() == 2**32 - 1
    bits = torch.tensor(4.0, requires_grad=True)
    fn.max_int(True, False, bits).backward()
    assert bits.grad.item() == pytest.approx(8 * 0.693147)


def test_shapes():
    x = torch.empty(2, 3, 4, 3)
    assert fn.over_tensor(x) == -1
    assert fn.over_output_channels(x) == fn.over_batch_over_tensor(x) == (2, -1)
    assert fn.over_batch_over_output_channels(x) == (2, 3, -1)
