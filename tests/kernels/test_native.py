"""The native path against the portable one, and both against the formulas in float64."""

import collections
import copy
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import cnn, fixed, images
from torch import nn
from torch.utils.checkpoint import checkpoint

import core
from core import function
from core.kernels import ROUNDING, fake_binarize, fake_quantize
from core.kernels.native import quantization, scratch, threads
from core.nn import QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from core.quant import AbsMean, Binary, Int, Learned, MinMax, Ternary

SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, 0.49999997, -0.49999997, 3e38, 8388607.5])
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.permute(3, 0, 2, 1).contiguous().permute(1, 3, 2, 0),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "expanded": lambda x: x[:, :, :1].expand_as(x),
}


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    monkeypatch.setenv("CORE_JIT", "1")


def on_both_paths(compute):
    results = []
    for setting in "10":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CORE_JIT", setting)
            results.append(compute())
    return results


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(a.nan_to_num().signbit(), b.nan_to_num().signbit())


@st.composite
def tensors(draw):
    """On ties of the step 1/4, between them, and special; in any layout, and perhaps empty."""
    shape = [draw(st.sampled_from(sizes)) for sizes in ([2, 1, 3, 0], [3, 1, 9], [1, 2, 5], [7, 1, 19])]
    torch.manual_seed(draw(st.integers(0, 999)))
    x = torch.where(torch.rand(shape) < 0.5, torch.randint(-40, 40, shape) / 8, torch.randn(shape) * 2)
    if draw(st.booleans()):
        x = torch.where(torch.rand(shape) < 0.2, SPECIAL[torch.randint(len(SPECIAL), shape)] / 4, x)
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](x)


@settings(max_examples=400)
@given(tensors(), st.data())
def test_the_paths_give_the_same_values_and_gradients(x, data):
    axis = data.draw(st.sampled_from([None, 0, 1, 3]))
    shape = () if axis is None else (x.shape[axis], *[1] * (3 - axis))
    scale = torch.full(shape, 0.25) if data.draw(st.booleans()) else torch.rand(shape) + 0.05
    low, high = data.draw(st.sampled_from([(-8, 7), (0, 15), (-1, 1), (-(2**31), 2**31 - 1)]))
    zero_point = torch.randint(max(low, -8), min(high, 8), shape).float() if data.draw(st.booleans()) else None
    mode, clips = data.draw(st.sampled_from([*ROUNDING, "binary"])), data.draw(st.booleans())
    relu, learns = clips and data.draw(st.booleans()), data.draw(st.booleans())
    grad = data.draw(st.sampled_from([*LAYOUTS.values(), lambda g: g.new_ones(()).expand_as(g)]))(torch.randn(x.shape))

    def quantize(x, scale):
        if mode == "binary":
            return fake_binarize(x, scale, clips)
        return fake_quantize(x, scale, zero_point, low, high, mode, clips, relu)

    def compute():
        leaves = x.detach().requires_grad_(), scale.clone().requires_grad_(learns)
        y = quantize(*leaves)
        assert_same(quantize(x, scale), y.detach())
        return y.detach(), *torch.autograd.grad(y, leaves[: 1 + learns], grad)

    native, portable = on_both_paths(compute)
    assert_same(native[0], portable[0])
    assert_same(native[1], portable[1])
    if learns:
        torch.testing.assert_close(native[2], portable[2], rtol=1e-3, atol=1e-5 * max(high, 100))


@pytest.mark.parametrize("relu", [False, True])
def test_the_narrow_residual_gives_the_gradients_of_the_formula(relu):
    x, grad = torch.randn(20, 500), torch.randn(20, 500)
    scale, ratio = torch.full((20, 1), 0.4), (x.relu() if relu else x).double() / torch.tensor(0.4).double()
    inside = (ratio.round() >= -6) & (ratio.round() <= 5) & ((x > 0) | (not relu))
    expected = (grad * (ratio.round().clamp(-6, 5) - ratio * inside)).sum(1, keepdim=True)

    def compute():
        leaves = x.clone().requires_grad_(), scale.clone().requires_grad_()
        y = fake_quantize(*leaves, torch.full((20, 1), 6.0), 0, 11, "half_even", True, relu)
        assert [(each.dtype, each.shape) for each in y.grad_fn.saved_tensors] == [(torch.int16, x.shape)]
        return torch.autograd.grad(y, leaves, grad)

    for grad_x, grad_scale in on_both_paths(compute):
        assert torch.equal(grad_x, grad * inside)
        torch.testing.assert_close(grad_scale, expected.float(), rtol=1e-3, atol=1e-2)


WEIGHTS = [
    *(Int(4), Int(8, per_channel=True), Int(3, power_of_two=True, rounding="floor"), Int(4, signed=False)),
    *(Int(4, symmetric=False, per_channel=True), Int(4, scale=Learned(), per_channel=True), Int(5, scale=MinMax())),
    *(Binary(per_channel=True), Ternary(), Int(4, scale=AbsMean(), power_of_two=True)),
]
ACTIVATIONS = [
    Int(4),
    Int(4, power_of_two=True),
    Int(3, per_channel=True),
    Int(4, symmetric=False),
    fixed(0.1),
    Binary(),
]


@given(st.sampled_from(WEIGHTS), st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans(), st.integers(0, 99))
def test_layers_agree_with_or_without_a_grid(weights, activations, is_relu, channels_last, seed):
    torch.manual_seed(seed)
    activation = (QuantReLU if is_relu else QuantIdentity)(activations, channels=5)
    model, x = nn.Sequential(QuantConv2d(2, 5, 3, weight_quant=weights), activation), images()
    model[0].weight.data[0] = 0
    core.calibrate(model, [x], progress=False)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * name.endswith("growth")
    model.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    def compute():
        y = model(x)
        return y.detach(), *torch.autograd.grad((y * torch.arange(4)).sum(), list(model.parameters()))

    lean, portable = on_both_paths(compute)
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)  # every quantizer is now called
    for native in (lean, compute()):
        assert_same(native[0], portable[0])
        assert_same(native[1], portable[1])
        torch.testing.assert_close(native[2:], portable[2:], rtol=1e-3, atol=1e-4)


@given(tensors())
def test_statistics_and_signs_agree(x):
    def compute():
        leaf, rows = x.detach().requires_grad_(), x.flatten(1) if x.numel() else torch.ones(1, 1)
        slope = torch.autograd.grad(function.abs_binary_sign_grad(leaf), leaf, x + 9)[0]
        return function.binary_sign_ste(x), slope, *core.kernels.extremes(rows), core.kernels.abs_mean(rows)

    torch.testing.assert_close(*on_both_paths(compute), rtol=0, atol=0, equal_nan=True)


def test_kept_memory_is_lent_to_one_tensor_at_a_time(monkeypatch):
    monkeypatch.setattr(scratch, "_free", collections.deque())
    monkeypatch.setattr(scratch, "_MOST_KEPT", 3 << 17)
    like = torch.empty(1 << 15)
    view = scratch.empty_like(like, torch.float32)[1:].detach()
    others = [scratch.empty_like(like, torch.float32) for _ in range(4)]
    addresses = {x.untyped_storage().data_ptr() for x in (view, *others)}
    assert len(addresses) == 5
    del view, others
    assert len(scratch._free) == 3
    assert scratch.empty_like(like, torch.float32).data_ptr() in addresses


def test_a_hook_on_a_quantizer_sees_its_input():
    layer, seen, x = QuantReLU(), [], torch.randn(9)
    core.calibrate(layer, [x], progress=False)
    layer.act_quant.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    layer(x)
    assert torch.equal(seen[0], x.relu())


def test_second_and_batched_gradients_agree():
    model, x = nn.Sequential(QuantLinear(3, 4), QuantReLU(Int(4)), QuantLinear(4, 2)), torch.randn(5, 3)
    core.calibrate(model, [x], progress=False)

    def compute():
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
        return *second, torch.autograd.functional.jacobian(model, x, vectorize=True)

    torch.testing.assert_close(*on_both_paths(compute))


def test_a_gradient_without_memory():
    for apply in (QuantReLU(), QuantIdentity(Binary()), function.abs_binary_sign_grad):
        x = torch.randn(4, 6, requires_grad=True)
        apply(x).sgn().sum().backward()  # its gradient is a tensor of zeros at address 0
        assert not x.grad.any()


@pytest.mark.parametrize("setting", "01")
@pytest.mark.parametrize(("rule", "views"), [(Learned(warmup=2), 1), (Learned(warmup=9), 2), (MinMax(), 2)])
def test_gradient_checkpointing_changes_nothing_during_or_after_warm_up(monkeypatch, setting, rule, views):
    monkeypatch.setenv("CORE_JIT", setting)
    model = nn.Sequential(QuantLinear(6, 8, weight_quant=Int(4, scale=Learned())), QuantReLU(Int(4, scale=rule)))
    twin = copy.deepcopy(model)
    for _ in range(4):
        inputs = [torch.randn(4, 6) * 4**view for view in range(views)]
        sum(checkpoint(model, x, use_reentrant=False).square().sum() for x in inputs).backward()
        sum(twin(x).square().sum() for x in inputs).backward()
    torch.testing.assert_close(*[[p.grad for p in each.parameters()] for each in (model, twin)])


def test_a_model_built_on_the_meta_device_is_set_up_by_reset_parameters():
    with torch.device("meta"):
        model = cnn()
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(7)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert not model.act.act_quant.calibrated
    assert model.act.act_quant.growth == 0
    assert model(images()).isfinite().all()


def test_channels_last_is_read_where_it_lies(monkeypatch):
    read, spread = [], threads.spread
    monkeypatch.setattr(quantization, "spread", lambda *args: read.append(args[2]) or spread(*args))
    conv, relu = QuantConv2d(2, 3, 2).to(memory_format=torch.channels_last), QuantReLU(fixed(0.1))
    y = conv(images())
    assert relu(y).is_contiguous(memory_format=torch.channels_last)
    assert read == [conv.weight.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize("has_openmp", [True, False])
def test_large_tensors_use_torchs_threads_and_callers_may_have_their_own(monkeypatch, has_openmp):
    monkeypatch.setattr(threads, "_openmp", threads._openmp if has_openmp else None)
    monkeypatch.setattr(threads, "GRAIN", 100)
    model, x = cnn(power_of_two=False), images(37)
    core.calibrate(model, [x], progress=False)

    def step(model):
        y = model(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    expected = step(model)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    meeting = threading.Barrier(3, timeout=60)  # which only three threads at once get past
    parts = threads.spread(lambda start, stop: (start, stop, meeting.wait())[:2], 1000)
    assert parts == [(0, 333), (333, 666), (666, 1000)]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(step, [copy.deepcopy(model) for _ in range(4)] + [model] * 8):
            assert_same(found[0], expected[0])
            torch.testing.assert_close(found, expected)


def python(script, **environment):
    command = [sys.executable, "-P", "-c", "import os, sys, torch, core\n" + textwrap.dedent(script)]
    inherited = {name: value for name, value in os.environ.items() if name != "CORE_JIT"}
    return subprocess.run(command, env=inherited | environment, check=True, capture_output=True, text=True, timeout=300)


def test_it_loads_on_first_use_from_its_cache_and_works_after_a_fork():
    QuantIdentity(fixed(0.5))(torch.ones(3))  # fills the cache
    script = """
        layer = core.nn.QuantIdentity(core.quant.Int(8, scale=core.quant.Fixed(0.5)))
        assert "numba" not in sys.modules
        torch.set_num_threads(2)
        x = torch.full((1 << 20,), 1.3)
        assert layer(x).mean() == 1.5
        assert sys.modules["core.kernels.native.loops"].forward_loop("half_even", False).stats.cache_hits
        if not (child := os.fork()):  # torch's own threads do not survive this, so only numpy looks
            os._exit(int(layer(x).numpy().mean() != 1.5))
        assert os.waitpid(child, 0)[1] == 0
        forked = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader([x] * 4, None, collate_fn=layer, **forked)
        print([float(y.mean()) for y in loader])
    """
    assert python(script).stdout == "[1.5, 1.5, 1.5, 1.5]\n"


def test_the_setting_without_numba():
    script = """
        sys.modules["numba"] = None
        for setting in ("", "0", "1", "yes"):
            os.environ["CORE_JIT"] = setting
            try:
                print(core.function.binary_sign_ste(torch.zeros(())).item())
            except core.ConfigError as error:
                print(error.cause[:33])
    """
    result = python(script)
    assert result.stdout.splitlines() == ["1.0", "1.0", "it insists on the native kernels,", "it cannot be 'yes'."]
    assert not result.stderr
