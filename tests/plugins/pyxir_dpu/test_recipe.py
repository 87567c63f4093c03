"""`core.quantize` gives a model that stays legal."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from dpu_networks import Join, classifier, exported, operators, positions, ready
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda, images, round_trip, sqnr, varying
from torch import nn

import core
from core.quant import Fixed, Int
from core_plugin_dpuv2 import DPUv2Manager


def errors(model, x):
    """Those of the handlers, without the time that a rehearsal takes."""
    report = DPUv2Manager.check(model, x[:1], rehearse=False)
    return [problem for problem in report.problems if problem.severity == "error"]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    x = images(16)
    return ready(nn.Sequential(nn.Conv2d(2, 2, 1), Join(nn.Identity(), nn.Conv2d(2, 2, 1), True), classifier()), x), x


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([1, 4, 15]))
def test_no_learned_scale_can_make_it_illegal(network, seed, spread):
    model, x = copy.deepcopy(network[0]), network[1]
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("growth"):
            parameter.data += torch.empty(1).uniform_(-spread, spread, generator=generator)
    assert errors(model, x) == []
    for quantizer in model.modules():
        quantizer.constraint = None
    assert spread < 15 or errors(model, x)


@pytest.mark.parametrize(
    ("weight", "bias", "shift"),
    [(0, 0.5, None), (1e-6, 100, 16), (1, 1e-7, None), (3e4, -1e9, 0)],
    ids=["zero weights", "tiny weights", "tiny bias", "dead"],
)
def test_extreme_layers_are_legal_and_keep_their_function(weight, bias, shift):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU()), images(16)
    model[0].weight.data *= weight
    model[0].bias.data.fill_(bias)
    result = ready(model, x)
    conv = exported(result, x).model.graph.node[0]
    torch.testing.assert_close(result(x), model(x), rtol=0.01, atol=0.03)
    assert shift in (None, positions(conv, "in")[0] + positions(conv, "weights")[0] - positions(conv, "out")[0])
    assert weight < 1 or sqnr(result[0].quant_weight().value, model[0].weight) > 30


def test_scales_give_way_to_a_fixed_one_and_branches_only_as_far_as_they_must():
    def conv(gain):
        layer = nn.Conv2d(1, 1, 1, bias=False)
        layer.weight.data.fill_(gain)
        return layer

    x = torch.linspace(-0.9, 0.9, 64).view(-1, 1, 1, 1)
    model = Lambda(lambda m, x: (m.a(x) + m.b(x), m.a(x) + m.c(x)), a=conv(1), b=conv(0.5), c=conv(1 / 64))
    model = nn.Sequential(conv(1), model)
    nodes = exported(ready(model, x), x).model.graph.node
    assert [positions(node, "in") for node in nodes if node.op_type == "Add"] == [[7, 8], [7, 9]]
    fixed = {"1.b.output_quant": Int(8, rounding="half_up", scale=Fixed(0.25))}
    nodes = exported(ready(model, x, overrides=fixed), x).model.graph.node
    assert [positions(node, "in") for node in nodes if node.op_type == "Add"] == [[4, 2], [7, 9]]


def test_it_trains_from_no_scales_and_every_parameter_learns():
    x = images(64)
    labels = (x[:, 0].mean((1, 2)) > 0).long()
    block = Join(nn.Identity(), nn.Conv2d(4, 4, 1), True)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.LeakyReLU(0.1), block, nn.AvgPool2d(6), nn.Flatten(), nn.Linear(4, 2))
    result = core.quantize(model, "dpuv2", x[:1]).train()
    optimizer = torch.optim.Adam(result.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(result(x), labels).backward()
        optimizer.step()
    assert all(parameter.grad is not None for parameter in result.parameters())
    assert (exported(result.eval(), x).run(x).argmax(1) == labels).float().mean() > 0.9


def test_copies_and_checkpoints_keep_the_constraints(network):
    model, x = copy.deepcopy(network[0]), network[1]
    model[2].left.weight_quant.growth.data += 3
    model[2].relu_2.act_quant.growth.data += 3
    fresh = core.quantize(
        nn.Sequential(nn.Conv2d(2, 2, 1), Join(nn.Identity(), nn.Conv2d(2, 2, 1), True), classifier()), "dpuv2", x[:1]
    )
    fresh.load_state_dict(model.state_dict())
    assert not torch.equal(model(x), network[0](x))
    for twin in (fresh.eval(), round_trip(model), copy.deepcopy(model).double()):
        assert torch.equal(twin(x.to(next(twin.parameters()).dtype)).float(), model(x))


def test_a_stored_model_still_opens():
    stored = torch.load(Path(__file__).parents[2] / "compatibility/stored/v1/dpu.pt", weights_only=False)
    assert torch.equal(exported(stored["model"], stored["input"]).run(stored["input"]), stored["output"])


def test_a_relu_moves_ahead_of_pools_and_dropout():
    def forward(m, x):
        x = F.relu(F.max_pool2d(m.drop(m.conv(x)), 2, 1))
        return x, F.leaky_relu(F.max_pool2d(m.conv(x), 2), 0.1)

    model, x = Lambda(forward, conv=nn.Conv2d(2, 2, 2), drop=nn.Dropout2d()).eval(), images(16)
    result = ready(model, x)
    assert operators(exported(result, x)) == ["Conv", "Relu", "MaxPool", "Conv", "LeakyRelu", "MaxPool"]
    assert min(map(sqnr, result(x), model(x))) > 28
    assert not torch.equal(result.train()(x)[0], result(x)[0])


def test_optimize_equalizes_across_the_dpus_own_layers():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.LeakyReLU(0.1), nn.AvgPool2d(2, 1), nn.Conv2d(8, 4, 3)).eval()
    gains = 2.0 ** torch.linspace(-4, 4, 8)
    model[0].weight.data *= gains.view(-1, 1, 1, 1)
    model[0].bias.data *= gains
    model[3].weight.data /= gains.view(1, -1, 1, 1)
    x = images(128)
    result = ready(model, x)
    before = sqnr(varying(result(x)), varying(model(x)))
    core.ptq.optimize(result, [x], progress=False)
    assert sqnr(varying(exported(result, x).run(x)), varying(model(x))) > before + 12


def test_the_usual_ways_to_write_sums_and_pools_stay_in_one_region():
    def forward(m, x):
        x = m.a(x).relu()
        x = sum([torch.add(m.b(x), other=x, alpha=1), x])
        x = F.max_pool2d(torch.cat([m.c(x), m.d(x)], 1).relu(), 2).relu()
        return F.avg_pool2d(x, x.size()[2:]), F.avg_pool2d(x, x.shape[-1])

    model, x = Lambda(forward, **{name: nn.Conv2d(2, 2, 1) for name in "abcd"}), images(16)
    result = ready(model, x)
    artifact = exported(result, x)
    assert artifact.report.problems == ()
    assert " ".join(operators(artifact)).startswith("Conv Relu Conv Add Add Conv Relu Conv Relu Concat MaxPool Global")
    assert min(map(sqnr, result(x), model(x))) > 25
    with pytest.raises(core.TraceError, match="goes another way"):
        result(torch.randn(1, 2, 8, 8))


def test_what_the_cpu_returns_is_rounded_only_for_the_layer_that_reads_it():
    def forward(m, x):
        features, gate = m.conv(x).relu().mean((2, 3)), m.conv(x).sigmoid()
        return features, m.fc(features), gate, m.fc(gate.flatten(1).view(-1, 2))

    model = nn.Sequential(nn.Conv2d(2, 2, 1), Lambda(forward, conv=nn.Conv2d(2, 2, 1), fc=nn.Linear(2, 2)))
    assert core.check(core.quantize(model, "dpuv2", torch.randn(1, 2, 12, 12)), "dpuv2").ok


@pytest.mark.parametrize("adds", [False, True])
def test_a_branch_of_zeros_costs_the_other_nothing(adds):
    dead, x = nn.Conv2d(2, 2, 1), images(16) / 1000
    dead.bias.data.fill_(-3)
    model = nn.Sequential(Join(nn.Identity(), nn.Sequential(dead, nn.ReLU()), adds))
    result = ready(model, x)
    assert errors(result, x) == []
    assert sqnr(result(x), model(x)) > 30
