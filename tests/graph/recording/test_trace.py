"""The tracer, held against the model that it traced. Exports of such models are in the standard target's tests."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, calibrated, po2
from torch import nn
from torch.nn.utils import prune

import core
from core.function import round_ste
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, isolated
from core.graph.notes import notes
from core.graph.recording.execution import execute
from core.graph.recording.replay import checked_trace
from core.nn import QuantLinear, QuantReLU
from core.tensor.quant_tensor import plain


def traced(function, batch=4, **modules):
    modules = {"act": QuantReLU(po2(), return_quant_tensor=True), "fc": QuantLinear(6, 6), **modules}
    x = torch.randn(batch, 2, 6)
    modules["act"](x)
    model = calibrated(Lambda(function, **modules), x)
    with isolated():
        return checked_trace(eval_copy(model), Inputs.bind(model, (x,), {}))


def run_graph(trace, inputs):
    return [plain(y) for y in execute(trace.graph, inputs.cloned().tensors).outputs()]


def augmented(m, x):
    y = m.fc(x)
    y += x
    y[:, 0] *= 2
    y[..., :2] = 1.0
    y.clamp_(min=-1)
    return F.relu(y, inplace=True)


def filled(m, x):
    y = x.new_zeros(x.shape[0], 2, 12)
    y[..., ::2] = m.act(x)
    return y


def checked_shape(m, x):
    assert x.shape[0] > 0
    assert x.shape[0] == m.fc(x).shape[0]
    return x * 2 if x.shape[-1] > 3 and x.dim() == 3 else x


GENERAL = {
    "residual": lambda m, x: m.act(m.fc(x) + x),
    "called_twice": lambda m, x: m.act(x) + m.act(m.fc(m.fc(x))),
    "view_by_size": lambda m, x: m.act(x).view(x.size(0), -1),
    "size_arithmetic": lambda m, x: m.fc(x).reshape(x.shape[0] * x.shape[1], x.numel() // x.shape[0] // 2),
    "shape_of_quant_tensor": lambda m, x: (y := m.act(x)).reshape(*y.shape[:-1], 3, 2).transpose(1, 2).value,
    "float_from_size": lambda m, x: x / x.shape[0] ** 0.5 / math.sqrt(x.shape[-1]),
    "len": lambda m, x: m.act(x).view(len(x), -1).reshape(2 * len(x), 6),
    "slice_by_size": lambda m, x: torch.cat([x, m.fc(x)])[x.shape[0] :],
    "tuples": lambda m, x: m.act(x).chunk(2, 1)[1] * x.max(1, keepdim=True).values,
    "parameters": lambda m, x: x @ m.fc.weight.T + m.fc.quant_weight()[0],
    "keywords": lambda m, x: torch.add(input=m.fc(input=x), other=x),
    "autograd_function": lambda m, x: round_ste(m.fc(x)),
    "input_in_place": lambda m, x: m.fc(x.sub_(1)) + x,
    "masked_mean": lambda m, x: (y := x - x[x > -9].mean()).view(y.shape[0], -1),
    "augmented": augmented,
    "filled": filled,
    "checked_shape": checked_shape,
    "structure": lambda m, x: {"a": x, "b": (m.act(x), None)},
}


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("name", GENERAL)
def test_a_trace_equals_its_model_at_any_batch_size(name, batch):
    trace, obstacle = traced(GENERAL[name], batch)
    assert obstacle is None
    inputs = trace.example.replace([torch.randn(7, 2, 6)])
    torch.testing.assert_close(run_graph(trace, inputs), trace.run_model(inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: x * 2 if x.shape[0] > 100 else x, r"branches on the batch size \(test_trace.py, line \d+\)"),
        (lambda m, x: x * 2 if x.shape[0] % 7 == 0 else x, "branches on the batch size"),
        (lambda m, x: torch.stack([m.fc(row) for row in x]), "loops over the batch"),
        (lambda m, x: x / math.sqrt(x.shape[0]), "plain Python"),
        (lambda m, x: 2 * m.act(x) if len(x) > 64 else m.act(x), "branches on the batch size"),
        (lambda m, x: m.fc(x) / min(len(x), 64), "plain Python"),
        (lambda m, x: torch.cat([m.fc(x[i : i + 64]) for i in range(0, x.shape[0], 64)]), "loops over the batch"),
        (lambda m, x: x.view(4, 12), "fails on a batch of 2"),
        (lambda m, x: x.squeeze(), "rank of `squeeze`"),
    ],
)
def test_what_ties_a_trace_to_its_batch_size_is_named(function, reason):
    assert re.search(reason, traced(function)[1])


def through_a_view(m, x):
    y = m.fc(x)
    y[0].zero_()
    return y


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, r"`__bool__`.*test_trace.py, line \d+.*\n.*torch.where"),
        (lambda m, x: x / 100 if x[x > 20].numel() else x, "`numel`"),
        (lambda m, x: x / 100 if len(torch.where(x > 20)[0] + 1) else x, "`__len__`"),
        (lambda m, x: x / m.act(x).max().item(), "`item`"),
        (lambda m, x: torch.from_numpy(x.numpy()), "`numpy`"),
        (lambda m, x: x + torch.randn_like(x), "random numbers"),
        (lambda m, x: torch.jit.script(core.function.binary_sign)(x), "scripted function"),
        (lambda m, x: x + m.fc.bias.add_(1), r"changes `fc.bias` in place"),
        (through_a_view, "another view"),
        (lambda m, x: (x, "text"), "other than tensors"),
    ],
)
def test_what_cannot_be_recorded_raises(function, message):
    with pytest.raises(core.TraceError, match=message):
        traced(function)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_submodule_is_named():
    with pytest.raises(core.TraceError, match=r"^inner: a TorchScript"):
        traced(lambda m, x: m.inner(x), inner=torch.jit.script(nn.Linear(6, 6)))


def test_layers_are_single_nodes_and_unused_work_is_dropped():
    trace, _ = traced(
        lambda m, x: (x.exp(), m.block(x) + x)[1], block=nn.Sequential(QuantLinear(6, 6), nn.LayerNorm(6))
    )
    assert [notes(node).name for node in trace.graph.nodes if node.op != "output"] == [
        "x",
        "block.0",
        "block.1",
        "add",
    ]


def test_hooks_are_part_of_the_model():
    fc, log = prune.l1_unstructured(QuantLinear(6, 6), "weight", 0.5), []
    fc.register_forward_hook(lambda layer, args, y: log.append(y.mean().item()))
    fc.register_forward_hook(lambda layer, args, y: y + 1)
    trace, _ = traced(lambda m, x: m.fc(x), fc=fc)
    with torch.no_grad():
        assert torch.equal(run_graph(trace, trace.example)[0], fc(*trace.example.tensors))


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.features = QuantLinear(6, 6), nn.BatchNorm1d(6), {}
        self.shortcut = lambda x, norm=self.norm: norm(x) + self.norm(x)
        self.fc.register_forward_hook(lambda layer, args, y: self.features.update(fc=y))

    def forward(self, x):
        return self.fc(x).relu() + self.shortcut(x), self.features["fc"]


def test_functions_that_mention_the_model_follow_its_copy():
    model, x = Closures(), torch.randn(4, 6)
    kept = model(x)[1]
    with isolated():
        trace, _ = checked_trace(eval_copy(model), Inputs.bind(model, (x,), {}))
        assert (model.features["fc"] is kept, model.norm.num_batches_tracked) == (True, 2)
        torch.testing.assert_close(run_graph(trace, trace.example.replace([-x])), list(model.eval()(-x)))
