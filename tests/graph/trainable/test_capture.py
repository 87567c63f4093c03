"""`core.graph.trace`, held against the model that it traced: in both modes, at other sizes, and while it trains."""

import copy
import dataclasses
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, cnn, images, round_trip, snapshot
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import core
from core.function import round_ste
from core.graph import trace

LINE = r"test_capture.py, line \d+"


def model_of(function):
    model = Lambda(function, fc=nn.Linear(6, 6), norm=nn.BatchNorm1d(2), drop=nn.Dropout(0.5))
    model.gain = nn.Parameter(torch.rand(6))
    model.register_buffer("average", torch.zeros(()))
    model.heads = nn.ModuleDict({"6": nn.Linear(6, 3), "7": nn.Identity()})
    return model


def step(model, x):
    """The output, the gradients and the buffers of one seeded call."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    return y, x.grad, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


def assert_alike(traced, model, shapes):
    for training in (True, False):
        for shape in shapes:
            x = torch.randn(shape)
            torch.testing.assert_close(step(traced.train(training), x), step(model.train(training), x), rtol=0, atol=0)


def stochastic_depth(m, x):
    y = m.fc(x)
    if m.training:
        y = y * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.7).div_(0.7)
    return x + y


def running_average(m, x):
    if m.training:
        m.average.mul_(0.9).add_(x.detach().mean())
    return m.fc(x) - m.average


def frozen_part(m, x):
    with torch.no_grad():
        y = m.fc(x)
    return y * m.gain + x


def clipped_weights(m, x):
    m.gain.data.clamp_(max=0.5)
    return x * m.gain


def unused_statistics(m, x):
    m.norm(x)
    torch.rand(3)
    return m.drop(x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.sin(), x.view_as(x)

    @staticmethod
    def backward(ctx, _, grad):
        return grad * ctx.factor, None


TRACED = {
    "layers": lambda m, x: m.drop(m.norm(m.fc(x))).relu_() * m.gain,
    "size_arithmetic": lambda m, x: m.fc(x).reshape(x.shape[0] * 2, x.numel() // len(x) // 2) / x.size(0) ** 0.5,
    "rounded_sizes": lambda m, x: x[:, :, : math.ceil(x.shape[2] / 4)] * abs(-x.shape[0]) * divmod(x.shape[0], 2)[1],
    "shape_branch": lambda m, x: m.fc(x) if x.shape[-1] == 6 and x.shape[0] < 100 else x,
    "isinstance": lambda m, x: m.fc(x) if isinstance(x, torch.Tensor) and isinstance(x.shape[0], int) else x,
    "size_as_key": lambda m, x: m.heads[str(x.shape[-1])](x),
    "training_as_argument": lambda m, x: F.dropout(m.fc(x), 0.3, m.training),
    "training_in_arithmetic": lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.4 * m.training),
    "layer_of_one_mode": lambda m, x: m.fc(x).tanh() if m.training else m.heads["6"](x).mT,
    "stochastic_depth": stochastic_depth,
    "running_average": running_average,
    "frozen_part": frozen_part,
    "clipped_weights": clipped_weights,
    "unused_statistics": unused_statistics,
    "straight_through": lambda m, x: round_ste(m.fc(x)),
    "custom_gradient": lambda m, x: Reversed.apply(m.fc(x), -2.0)[1],
    "checkpoint": lambda m, x: torch.utils.checkpoint.checkpoint(m.fc, x, use_reentrant=False),
    "expand_unless_single": lambda m, x: x + (m.gain.expand(len(x), 2, 6) if x.shape[0] != 1 else m.gain),
    "noise": lambda m, x: x + torch.randn_like(x),
    "constant": lambda m, x: (1 - x) * torch.from_numpy(m.average.numpy()[None] + 2),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_trace_computes_and_trains_as_its_model_does(name):
    model = model_of(TRACED[name])
    before = snapshot(model)
    traced = trace(model, torch.ones(1 + len(name) % 3, 2, 6))
    assert snapshot(model) == before
    assert isinstance(traced, fx.GraphModule)
    assert_alike(copy.deepcopy(round_trip(traced)), model, [(5, 2, 6), (1, 2, 6)])


def loop_over_time(m, x):
    return sum(m.fc(x[:, step]) for step in range(x.shape[1]))


GUARDED = {
    "branch": (lambda m, x: 2 * x if x.shape[0] > 4 else x, (5, 2, 6), "`5 > 4` is True"),
    "single_sample": (lambda m, x: 2 * x if x.shape[0] == 1 else x, (1, 2, 6), "`1 == 1` is True"),
    "key": (TRACED["size_as_key"], (2, 2, 7), "'7'"),
    "rows": (lambda m, x: torch.stack([m.fc(row) for row in x]), (3, 2, 6), "`3 == 2` is False"),
    "sqrt": (lambda m, x: x / math.sqrt(x.shape[0]), (3, 2, 6), "dimension 0 has size 3"),
    "range": (loop_over_time, (2, 3, 6), "dimension 1 has size 3"),
    "len": (lambda m, x: 2 * x if len(x) > 64 else x + 1, (65, 2, 6), "dimension 0"),
    "len_in_training": (lambda m, x: x * (2 if m.training and len(x) > 64 else 1), (65, 2, 6), "dimension 0"),
    "cut": (lambda m, x: x[..., : min(int(x.shape[2]), 500)], (2, 2, 501), "dimension 2"),
    "chunks": (lambda m, x: torch.cat([x[..., i : i + 64] for i in range(0, x.shape[2], 64)], 2), (2, 2, 99), "plain"),
}


@pytest.mark.parametrize("name", GUARDED)
def test_where_the_model_would_go_another_way_the_trace_names_the_line(name):
    function, shape, message = GUARDED[name]
    model = model_of(function)
    traced = round_trip(trace(model, torch.randn(2, 2, 6)))
    assert_alike(traced, model, [(2, 2, 6)])
    with pytest.raises(core.TraceError, match=f"{re.escape(message)}.*{LINE}"):
        traced(torch.randn(shape))


def test_a_buffer_that_decides_a_branch_is_guarded():
    traced = trace(model_of(lambda m, x: x if m.average else -x), torch.ones(2, 2, 6))
    assert traced(torch.ones(1, 2, 6)).sum() == -12
    traced.average.fill_(1)
    with pytest.raises(core.TraceError, match=LINE):
        traced(torch.ones(1, 2, 6))


def replaced_buffer(m, x):
    m.average = x.detach().mean()
    return x


def warming_up(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * (m.calls < 5000)


def counted(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "`__bool__`"),
        (lambda m, x: x * m.gain[0].item(), "`item`"),
        (lambda m, x: x if m.training and torch.rand(()) < 0.01 else m.fc(x), "`__bool__`"),
        (lambda m, x: x.neg() if m.training and random.random() < 0.01 else x.abs(), "random number from Python"),
        (lambda m, x: torch.jit.script(core.function.binary_sign)(x) + 1, "scripted function"),
        (lambda m, x: torch.utils.checkpoint.checkpoint(m.fc, x, use_reentrant=True), "a module or a closure"),
        (replaced_buffer, "in the place of `average`"),
        (counted, "a second run differs"),
        (warming_up, "a second run differs"),
        (lambda m, x: (y := m.fc(x)).register_hook(torch.neg) and y, "hook on a tensor"),
        (lambda m, x: x @ x, "fails on the example"),
    ],
)
def test_what_cannot_be_recorded_raises_and_names_the_line(function, message):
    with pytest.raises(core.TraceError, match=message) as caught:
        trace(model_of(function), torch.randn(2, 2, 6))
    assert re.search(LINE, str(caught.value))


def test_each_part_follows_its_own_mode():
    model = nn.Sequential(model_of(stochastic_depth), model_of(TRACED["training_as_argument"]))
    traced, x = trace(model, torch.randn(2, 2, 6)), torch.randn(8, 2, 6)
    for index in range(2):
        for each in (model, traced):
            each.train()[index].eval()
        torch.testing.assert_close(step(traced, x), step(model, x))


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_a_train_method_of_its_own_still_holds():
    model = FrozenNorm(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
    assert_alike(round_trip(trace(model, torch.randn(1, 6))), model, [(4, 6)])


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda fc: prune.l1_unstructured(fc, "weight", 0.5)])
def test_computed_weights_keep_training(wrap):
    model = nn.Sequential(wrap(nn.Linear(6, 6)))
    assert_alike(trace(model, torch.randn(2, 6)), model, [(3, 6)])


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    count: int
    extra: dict


class Arguments(nn.Module):
    def forward(self, pair, skipped=None, mask=None, *, mode="sum", **others):
        y = (pair[0] + pair[1]["b"]) * mask if mode == "sum" else pair[0]
        return Result(y, y.shape[0], {"shifted": y + others["shift"]}), None


def test_arguments_and_results_keep_their_form():
    def call(size):
        return {"pair": [torch.randn(size), {"b": torch.randn(size)}], "mask": torch.rand(size), "shift": torch.rand(1)}

    model, given = Arguments(), call(5)
    traced = round_trip(trace(model, call(2) | {"mode": "sum"}))
    (found, nothing), (expected, _) = traced(given["pair"], None, given["mask"], shift=given["shift"]), model(**given)
    assert (type(found), type(found.count), nothing) == (Result, int, None)
    torch.testing.assert_close(vars(found), vars(expected))
    for wrong, message in [
        ({"mode": "first"}, "mode: .* traced with 'sum', but got 'first'"),
        ({"skipped": 1}, "skipped: .* traced with None"),
        ({"mask": None}, "mask: .* tensor of 1 dimensions, but got None"),
        ({"pair": [*given["pair"], given["mask"]]}, "pair: .* 2 items"),
        ({"bias": 1}, "unexpected keyword argument 'bias'"),
    ]:
        with pytest.raises(core.CoreError, match=message):
            traced(**given | wrong)


def test_tensors_are_made_on_the_device_that_the_trace_is_moved_to():
    model = model_of(lambda m, x: m.fc(x) + torch.arange(x.shape[2], device=x.device) + m.table)
    model.table = torch.rand(6)
    assert trace(model, torch.randn(2, 2, 6)).to("meta")(torch.empty(3, 2, 6, device="meta")).shape == (3, 2, 6)


def test_an_error_inside_no_grad_leaves_gradients_on():
    with pytest.raises(RuntimeError):
        trace(model_of(frozen_part), torch.randn(2, 2, 6))(torch.randn(2, 2, 5))
    assert torch.is_grad_enabled()


def test_layers_are_single_nodes_and_stay_uncalibrated():
    model = cnn().eval()
    traced = trace(model, images(1))
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == list(dict(model.named_children()))
    with pytest.raises(core.NotCalibratedError, match=r"inp\.act_quant"):
        traced(images())
    assert_alike(traced, model, [(4, 2, 6, 6)])


def test_a_scale_that_forward_reads_is_no_constant():
    model = Lambda(lambda m, x: (y := m.act(x)).value / y.scale, act=core.nn.QuantReLU(return_quant_tensor=True))
    assert_alike(trace(model, torch.randn(2, 6)), model, [(4, 6)])


@pytest.mark.parametrize("layer", [nn.Linear(6, 2), nn.TransformerEncoderLayer(6, 2, 8)])
def test_a_model_that_is_one_of_torchs_layers(layer):
    assert_alike(trace(layer, torch.randn(3, 2, 6)), layer, [(4, 5, 6)])


def test_a_count_of_calls_that_changes_nothing_is_no_obstacle():
    model = model_of(lambda m, x: setattr(m, "calls", getattr(m, "calls", 0) + 1) or m.fc(x))
    assert_alike(trace(model, torch.randn(2, 2, 6)), model, [(3, 2, 6)])


def test_packed_sequences_are_refused():
    pack = nn.utils.rnn.pack_padded_sequence
    with pytest.raises(core.TraceError, match=f"^rnn: a packed sequence.*{LINE}"):
        trace(Lambda(lambda m, x: m.rnn(pack(x, [2, 1]))[1], rnn=nn.GRU(6, 2)), torch.randn(2, 2, 6))


def test_names_that_a_graph_module_cannot_have_are_refused():
    with pytest.raises(core.TraceError, match=r"^heads\.class: fx cannot write 'class'"):
        trace(Lambda(lambda m, x: m.heads["class"](x), heads=nn.ModuleDict({"class": nn.ReLU()})), torch.ones(2))
    with pytest.raises(core.TraceError, match="attribute `graph`"):
        trace(Lambda(lambda m, x: m.graph(x), graph=nn.ReLU()), torch.ones(2))
