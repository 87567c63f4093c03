import copy

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, round_trip
from torch import nn

import core
from core.graph import signatures, trace
from core.graph.wrappers import FloatWrapper, IntWrapper, ScriptModuleWrapper, StrWrapper, torchscript_wrapper

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)

    def forward(self, x):
        y = self.norm(self.fc(x))
        if y.sum() > 0 and not self.training:  # only TorchScript can keep this
            y = -y
        return y, y.shape[0] * x


def scripted_model():
    inner = Gate()
    model = Lambda(lambda m, x: m.fc(torch.add(*m.gate(x))), gate=torch.jit.script(inner), fc=nn.Linear(6, 6))
    model.fc.weight = inner.fc.weight
    return model


def test_a_scripted_submodule_is_one_node_that_trains_and_is_saved():
    model = scripted_model()
    traced = copy.deepcopy(round_trip(trace(model, torch.randn(2, 6))))
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["gate", "fc"]
    assert traced.fc.weight is traced.gate.fc.weight
    assert isinstance(model.gate, torch.jit.ScriptModule)
    for training in (True, False, False, False):
        x, results = torch.randn(5, 6), []
        for each in (model, traced):
            each.train(training)(x).square().sum().backward()
            results.append((each(x), {name: p.grad for name, p in each.named_parameters()}, each.state_dict()))
        torch.testing.assert_close(*results)
    assert traced.double()(x.double()).dtype == torch.float64


def test_a_model_that_is_scripted_as_a_whole():
    model, x = torch.jit.script(Gate()).eval(), torch.randn(3, 6)
    torch.testing.assert_close(trace(model, x[:2])(x), model(x))


def test_torchscript_wrapper_gives_a_copy_with_the_same_names():
    model, x = scripted_model().eval(), torch.randn(3, 6)
    wrapped = torchscript_wrapper(model)
    assert type(wrapped.gate) is ScriptModuleWrapper
    assert type(model.gate) is not ScriptModuleWrapper
    wrapped.load_state_dict(model.state_dict())
    assert torch.equal(wrapped(x), model(x))
    with pytest.raises(core.ConfigError, match="wraps a ScriptModule"):
        ScriptModuleWrapper(model)


def test_sizes_are_wrappers_while_a_model_is_recorded():
    seen = []
    trace(Lambda(lambda _, x: seen.append((x.shape[0], x.shape[0] / 4, f"{x.shape[0]:02}")) or x), torch.ones(2))
    assert list(map(type, seen[0])) == [IntWrapper, FloatWrapper, StrWrapper]
    assert seen[0] == (2, 0.5, "02")
    assert type(seen[0][0] + 1) is int  # the recording is over


def test_the_signature_tables():
    tables = [
        signatures.get_torch_overrides(),
        signatures.get_tensor_overrides(),
        signatures.get_nn_functional_overrides(),
    ]
    for own, function in enumerate([torch.matmul, torch.Tensor.matmul, F.dropout]):
        assert [function in table for table in tables] == [index == own for index in range(3)]
        assert function in signatures.get_testing_overrides()
    assert signatures.named_arguments(F.conv2d, "xwbs", {"groups": 2}) == {
        "input": "x",
        "weight": "w",
        "bias": "b",
        "stride": "s",
        "groups": 2,
    }
