"""`torch.compile(fullgraph=True)`, against the same training without it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from dpu_networks import classifier
from models import Lambda, fixed, images
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import core
from core import nn as qnn
from core.quant import Binary, Int, IntBias, Learned, MinMax, Percentile, Ternary, Trunc

# torch's compiler calls what torch warns of.
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore::FutureWarning:torch"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def learned(bits, warmup=3, **options):
    return Int(bits, scale=Learned(warmup=warmup), **options)


class Everything(nn.Module):
    """QuantTensors from the input to the logits, and scales whose warm-ups end at different steps."""

    def __init__(self):
        super().__init__()
        handed_on = {"return_quant_tensor": True}
        self.inp = qnn.QuantIdentity(learned(8, symmetric=False), **handed_on)
        weights = Int(4, per_channel=True, scale=Learned())
        self.conv, self.norm = qnn.QuantConv2d(2, 4, 3, weight_quant=weights, bias_quant=IntBias()), nn.BatchNorm2d(4)
        self.relu = qnn.QuantReLU(learned(4, 4, power_of_two=True), **handed_on)  # called twice
        self.side = qnn.QuantConv2d(4, 4, 1, weight_quant=Ternary(), bias_quant=Int(8, scale=MinMax()))
        self.joined = qnn.QuantConv2d(8, 4, 1, weight_quant=Int(4), bias_quant=IntBias())
        self.add = qnn.QuantEltwiseAdd(input_quant=Int(6, scale=Percentile(99)), **handed_on)
        self.pool = qnn.QuantAvgPool2d(2, output_quant=Trunc(6), **handed_on)
        self.sign = qnn.QuantIdentity(Binary(), **handed_on)
        self.head = qnn.QuantLinear(4, 3, weight_quant=Int(4, per_channel=True), bias_quant=IntBias())

    def forward(self, x):
        x = self.relu(self.norm(self.conv(self.inp(x))))
        y = self.relu(self.side(x))
        x = self.add(self.joined(torch.cat([x + y, x], 1)), self.sign(y - 0.2))
        x = self.pool(F.max_pool2d(x, 2))
        return self.head(x.view(x.shape[0], -1).relu()[:, :4])


def train(model, steps):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(steps):
        x = images(16)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), (x[:, 0].mean((1, 2)) > 0).long())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.long
def test_training_from_scratch_compiles_twice_and_matches(monkeypatch):
    monkeypatch.setenv("CORE_JIT", "0")  # the same order of sums
    model = Everything()
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    assert train(compiled, 8) == pytest.approx(train(twin, 8), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    # The running scale of `add` is tracked for ever.
    assert [str(graph.graph).count("core_quant.current_fit") for graph in counter.graphs] == [5, 1]
    x = images(16)
    torch.testing.assert_close(compiled.eval()(x), twin.eval()(x))


def small():
    return nn.Sequential(
        qnn.QuantIdentity(fixed(1 / 32), return_quant_tensor=True),
        qnn.QuantConv2d(2, 4, 6, weight_quant=Int(4), bias_quant=IntBias()),
        qnn.QuantReLU(learned(4), return_quant_tensor=True),
        nn.Flatten(),
        qnn.QuantLinear(4, 2, weight_quant=Int(4), bias_quant=IntBias()),
    )


@pytest.mark.long
def test_the_default_backend_gives_the_gradients_of_eager_mode():
    model = small()
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for x in images(80).split(16):
        for each in (compiled, twin):
            each(x).square().sum().backward()
    torch.testing.assert_close(*[[p.grad for p in each.parameters()] for each in (model, twin)], rtol=1e-3, atol=1e-4)
    assert counter.frame_count == 2


@pytest.mark.long
def test_the_default_backend_computes_short_groups():
    layer = qnn.QuantLinear(40, 8, weight_quant=Int(4, group_size=32), input_quant=core.quant.MX("e2m1"))
    x, found = torch.randn(6, 40, requires_grad=True), []
    for each in (layer, torch.compile(layer, fullgraph=True)):
        y = each(x)
        found.append((y, torch.autograd.grad(y.square().sum(), [x, layer.weight])))
    torch.testing.assert_close(*found)


def test_a_steady_step_never_reads_from_the_device():
    """Any read of a tensor on the meta device raises."""
    model = small()
    train(model, 4)
    model.to("meta")
    for each in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        model.zero_grad()
        each(torch.empty(4, 2, 6, 6, device="meta")).sum().backward()
        assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_a_loaded_model_compiles_once_and_an_uncalibrated_one_raises():
    trained, model, counter = small(), small(), CompileCounterWithBackend("eager")
    with pytest.raises(core.NotCalibratedError):
        torch.compile(model.eval(), fullgraph=True, backend="eager")(images())
    train(trained, 4)
    model.train().load_state_dict(trained.state_dict())
    train(torch.compile(model, fullgraph=True, backend=counter), 3)
    assert counter.frame_count == 1


def test_neither_an_early_evaluation_nor_another_warm_up_costs_a_compilation():
    counter = CompileCounterWithBackend("eager")
    for warmup in (2, 3):
        model = nn.Sequential(nn.Flatten(), nn.Linear(72, 2), qnn.QuantReLU(learned(4, warmup)))
        compiled = torch.compile(model, fullgraph=True, backend=counter)
        for _ in range(5):
            train(compiled.train(), 1)
            compiled.eval()(images(16))
    assert counter.frame_count == 3


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"),
    reason="this torch has no such setting",
)
def test_gradient_checkpointing_with_the_setting_that_the_docs_give():
    model, x = small(), images()
    core.calibrate(model, [x], progress=False)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        y = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*[torch.autograd.grad(each.sum(), model[1].weight) for each in (y, model(x))])


def test_blocks_that_are_compiled_one_by_one_share_their_code():
    blocks = [Lambda(lambda m, x: m.relu(x - 0.1), relu=qnn.QuantReLU(learned(4))) for _ in range(12)]
    model, counter = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(72, 2)), CompileCounterWithBackend("eager")
    model.insert(0, nn.Conv2d(2, 2, 1))
    for block in blocks:
        block.compile(fullgraph=True, backend=counter)
    train(model, 6)
    assert counter.frame_count == 2
    assert [int(block.relu.act_quant.steps) for block in blocks] == [3] * 12


@pytest.mark.parametrize("target", ["standard", "finn", "dpuv2"])
def test_what_quantize_returns_compiles(target):
    model = core.quantize(classifier(), target, images(1), check=False).train()
    core.calibrate(model, [images(16)], progress=False)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("eager")
    assert train(torch.compile(model, fullgraph=True, backend=counter), 2) == pytest.approx(train(twin, 2), rel=1e-3)
    assert counter.frame_count == 1


def test_trunc_refuses_a_width_that_compiled_code_can_only_guess():
    a, b = (qnn.QuantIdentity(fixed(scale), return_quant_tensor=True) for scale in (0.5, 0.25))
    trunc = qnn.TruncQuantAccumulator(4)
    compiled = torch.compile(lambda x: a(x) + b(x), fullgraph=True, backend="eager")
    trunc(a(images()) + b(images()))
    with pytest.raises(core.ConfigError, match="width is a guess"):
        trunc(compiled(images()))
