"""What a vendor can count on: sites that answer, layers that state their own parts, and a pipeline out of reach."""

import copy
import pickle

import attrs
import pytest
import torch
import torch.nn.functional as F
from models import Lambda, calibrated, cnn, images, po2, snapshot
from torch import nn

import core
from core.backend import BaseManager, hooks_for
from core.graph.recording.execution import execute
from core.graph.sites.preparation import described
from core.nn import QuantIdentity, QuantLinear, WeightedLayer
from core.quant import Int, IntBias, shortcut
from core.quant.format import Format
from core_plugin_standard import StdONNXManager


def sites_of(model, x):
    return list(described(model, x).sites.values())


def test_a_site_gives_the_constants_of_its_own_call():
    fine, coarse = (QuantIdentity(po2(bits), return_quant_tensor=True) for bits in (8, 3))
    layer, x = QuantLinear(4, 2, bias_quant=IntBias()), torch.randn(8, 4)
    model = calibrated(Lambda(lambda m, x: (m.fc(m.a(x)), m.fc(m.b(x))), fc=layer, a=fine, b=coarse), x)
    calls = [site for site in sites_of(model, x) if site.is_a(nn.Linear)]
    for site, grid in zip(calls, (fine(x).grid, coarse(x).grid), strict=True):
        assert torch.equal(site.weight.codes(), layer.quant_weight(grid).codes())
        assert torch.equal(site.bias.codes(), layer.quant_bias(grid).codes())
    assert not torch.equal(calls[0].bias.codes(), calls[1].bias.codes())


def test_a_site_says_what_a_function_does_as_a_layer():
    model = Lambda(lambda _, x: F.max_pool2d(x.clamp(0, 6), 2).mean((2, 3)).exp())
    clip, pool, mean, other = sites_of(model, images())
    assert (clip.operation.min_val, clip.operation.max_val, pool.operation.kernel_size) == (0, 6, 2)
    assert isinstance(mean.operation, nn.AdaptiveAvgPool2d)
    assert (other.operation, other.weight, pool.selects, other.selects) == (torch.Tensor.exp, None, True, False)


def test_the_executor_frees_each_value_after_its_last_reader():
    trace = described(nn.Sequential(*[nn.Tanh() for _ in range(6)]), images()).trace
    execution = execute(trace.graph, [images()])
    assert max(len(execution.values) for _ in execution.steps()) == 1


def test_a_managers_private_names_are_its_own():
    names = ("_build", "_lower", "_prepare", "_registry", "_check", "_options")
    mine = type("Mine", (StdONNXManager,), {"name": "mine", **dict.fromkeys(names)})
    assert core.export(calibrated(cnn(), images()), mine).verification.exact
    assert [name for name in vars(BaseManager) if name.startswith("_") and not name.endswith(("__", "_impl"))] == []


def test_without_a_rehearsal_only_the_handlers_are_asked():
    class Unwritable(StdONNXManager):
        def write(self, lowered):
            raise core.UnsupportedError("it was asked to write.")

    assert core.check(cnn(), Unwritable, images(), rehearse=False).ok
    assert not core.check(cnn(), Unwritable, images()).ok
    assert core.check(cnn(), "dpuv2", images(), rehearse=False) == core.check(cnn(), "dpuv2", images())


def test_a_handler_that_writes_to_its_layer_leaves_the_callers_model_alone():
    (linear,) = [each for each in StdONNXManager.handlers if each.handled_layer is QuantLinear]

    class Writing(linear):
        def prepare_for_export(self, site):
            site.layer.weight.data.copy_(site.weight.value)
            super().prepare_for_export(site)

    mine = type("Mine", (StdONNXManager,), {"handlers": (*StdONNXManager.handlers, Writing)})
    model, x = calibrated(cnn(), images()), images()
    before = snapshot(model)
    assert core.export(model, mine, x).verification.exact
    assert snapshot(model) == before


def test_hooks_for_answers_for_its_own_targets():
    managers, handlers, placeholders, transforms = hooks_for(StdONNXManager)
    assert (managers(), handlers("standard")) == ([StdONNXManager], list(StdONNXManager.handlers))
    assert placeholders("standard") == list(StdONNXManager.placeholders)
    assert (transforms("standard"), handlers("finn")) == ([], [])


class Columns(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.gate = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.rand(outputs))
        self.bias = None


class QuantColumns(WeightedLayer, Columns):
    """A vendor's layer, with its weight the other way round, and a slot of its own."""

    quantizer_slots = (*WeightedLayer.quantizer_slots, "gate_quant")

    def apply_weight(self, x, weight, bias):
        return F.linear(x, weight, bias)

    def weight_by_output(self, weight):
        return weight.T

    def weight_as_stored(self, by_output):
        return by_output.T


def test_a_vendors_layer_takes_part_in_gptq_and_summary():
    layer = QuantColumns(16, 8, weight_quant=Int(3, per_channel=True), input_quant=Int(8))
    x = torch.randn(256, 4) @ torch.randn(4, 16)
    model = calibrated(nn.Sequential(layer), x)
    original = copy.deepcopy(model)
    core.ptq.gptq(model, [x], progress=False)
    before, after = ((each(x) - x @ original[0].weight).norm() for each in (original, model))
    assert after < 0.5 * before
    (row,) = core.summary(model, x).layers
    assert (row.weight, row.products) == ("int3 per channel", 128)
    layer.gate_quant = Int(4)
    assert len(layer.gate_quant(layer.gate).codes().unique()) > 2


def test_an_older_pickle_gets_the_defaults_of_fields_that_it_lacks():
    form = Format(bits=4, signed=True, narrow=False)
    blank = Format.__new__(Format)
    blank.__setstate__({name: x for name, x in form.__getstate__().items() if name != "rounding"})
    assert blank == form == pickle.loads(pickle.dumps(form))


@pytest.mark.parametrize(("group", "allowed"), [(None, True), (32, False)])
def test_the_native_shortcut_refuses_a_field_that_it_does_not_know(group, allowed):
    @attrs.frozen(kw_only=True)
    class Grouped(Format):
        group: int | None = None

    assert shortcut._is_allowed(Grouped(bits=4, signed=True, narrow=False, group=group)) == allowed
