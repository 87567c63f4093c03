"""Structures that are easy to get wrong, from the float model to each target's file."""

import pytest
import torch
from hard_networks import (
    DPUS,
    assert_close_to_float,
    assert_exports,
    assert_refused,
    assert_right,
    assert_same,
    conv,
    each_target,
    network,
    outputs_of,
    quantized,
    scaled,
)
from models import images
from torch import nn
from torch.utils._pytree import tree_map

import core
from core.quant import Fixed, Int

INTEGER_ONLY = ("finn", "hls4ml", *DPUS)


@each_target
def test_a_layer_called_twice_is_right_on_both_scales(target):
    def forward(m, x):
        x = m.stem(x).relu()
        return m.twice(x), m.twice(m.loud(x).relu())

    model = network(forward, stem=conv(), loud=scaled(conv(4, 4, 1), 100), twice=conv(4, 3, 1))
    result, _ = assert_right(model, target)
    assert sum(name.endswith("weight") for name, _ in result.named_parameters()) == 3
    quiet, loud = model(images())
    assert loud.std() > 20 * quiet.std()


NORMS = {
    "two_norms": lambda m, x: m.head((m.norm(y := m.conv(x)) + m.other(y)).relu()),
    "read_before_the_norm": lambda m, x: m.head((m.norm(y := m.conv(x)) + y).relu()),
}


@each_target
@pytest.mark.parametrize("case", NORMS)
def test_a_norm_that_shares_its_convolution_is_not_folded(case, target):
    model = network(NORMS[case], conv=conv(), norm=nn.BatchNorm2d(4), other=nn.BatchNorm2d(4), head=conv(4, 3, 1))
    result = assert_refused(model, target, "norm", "batch norm") if target in DPUS else assert_right(model, target)[0]
    assert isinstance(result.norm, nn.BatchNorm2d)
    assert torch.equal(result.conv.weight, model.conv.weight)


@each_target
def test_tied_weights_stay_tied_through_optimizing_training_and_reloading(target):
    model = network(lambda m, x: m.b(m.a(x).relu()), a=conv(2, 2, padding=1), b=conv(2, 2, padding=1))
    model.b.weight = model.a.weight
    x = images(32)
    result = core.quantize(model, target, x[:1])
    core.ptq.optimize(result, [x], progress=False)
    assert_close_to_float(result(x), model(x))
    result.train()(x).square().mean().backward()
    torch.optim.SGD(result.parameters(), 0.1).step()
    reloaded = core.quantize(model, target, x[:1])
    reloaded.load_state_dict(result.state_dict())
    for each in (result, reloaded):
        assert each.a.weight is each.b.weight
        assert not torch.equal(each.a.weight, model.a.weight)
    assert_exports(reloaded, target, images())
    assert torch.equal(reloaded.a.quant_weight().value, reloaded.b.quant_weight().value)


def add_in_place(m, x):
    y = m.loud(x)
    y += m.quiet(x).relu()
    return m.head(y.relu())


def concatenate(m, x):
    return m.head(torch.cat([m.loud(x).relu(), m.quiet(x)], 1))


@each_target
@pytest.mark.parametrize(("forward", "channels"), [(add_in_place, 4), (concatenate, 8)])
def test_a_join_of_different_scales_is_aligned_and_the_same_in_both_modes(forward, channels, target):
    model = network(forward, loud=scaled(conv(), 6), quiet=conv(), head=conv(channels, 3, 1))
    result, file = assert_right(model, target)
    x = images()
    assert torch.equal(result.train()(x), result.eval()(x))
    if target in DPUS:
        (node,) = (node for node in file.graph.node if node.op_type in ("Add", "Concat"))
        (positions,) = (each.ints[1::2] for each in node.attribute if each.name == "vai_quant_in")
        assert len(positions) == 2
        assert max(positions) - min(positions) <= (2 if node.op_type == "Add" else 0)
    else:
        join = result.add if forward is add_in_place else result.cat
        assert (join.input_quant is not None) == (target != "standard")


@each_target
def test_relu6_keeps_its_cap_where_the_quantizer_reaches_beyond_it(target):
    model, x = nn.Sequential(scaled(conv(), 10), nn.ReLU6()).eval(), images()
    assert model[0](x).max() > 12
    wide = {"1.act_quant": Int(8, scale=Fixed(0.125))} if target not in DPUS else None
    result, file = assert_right(model, target, overrides=wide)
    assert result(x).max() == outputs_of(file, target, x)[0].max() == 6


# Each layer, the targets that refuse it, and a word of their reason.
GEOMETRY = {
    "same_with_an_even_kernel": (lambda: conv(4, 4, (2, 4), padding="same"), (), ""),
    "reflect": (lambda: conv(4, 4, padding=1, padding_mode="reflect"), INTEGER_ONLY, "reflect"),
    "dilation": (lambda: conv(4, 4, padding=2, dilation=2), (), ""),
    "groups": (lambda: conv(4, 4, groups=2), DPUS, "groups"),
    "depthwise": (lambda: conv(4, 4, groups=4), ("dpuv1",), "groups"),
    "dilated_max_pool": (lambda: nn.MaxPool2d(2, 1, dilation=2), INTEGER_ONLY, "dilat"),
    "max_pool_ceil_mode": (lambda: nn.MaxPool2d(3, 2, ceil_mode=True), ("hls4ml",), "padding"),
    "average_ceil_mode": (lambda: nn.AvgPool2d(3, 2, ceil_mode=True), INTEGER_ONLY, "divi"),
    "count_include_pad": (lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False), INTEGER_ONLY, "divi"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each_target
@pytest.mark.parametrize("case", GEOMETRY)
def test_geometry_equals_torch_and_is_exported_right_or_refused(case, target):
    layer, refusing, cause = GEOMETRY[case]
    model = nn.Sequential(conv(padding=1), nn.ReLU(), layer(), conv(4, 3, 1)).eval()
    if target in refusing:
        assert_refused(model, target, "2", cause)
    else:
        assert_right(model, target)


class TwoInputs(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.left, self.right, self.first, self.second = conv(), conv(), conv(4, 3, 1), conv(4, 3, 1)
        self.arrange = arrange

    def forward(self, image, depth):
        y = (self.left(image) + self.right(depth)).relu()
        return self.arrange(self.first(y), self.second(y))


class KeywordInput(TwoInputs):
    def forward(self, image, *, depth):
        return super().forward(image, depth)


def names(file):
    return [value.name for value in file.graph.input], [value.name for value in file.graph.output]


@each_target
def test_several_inputs_and_a_tuple_of_outputs(target):
    model, x = TwoInputs(lambda a, b: (a, b)).eval(), (images(32), images(32))
    result = quantized(model, target, *x)
    assert type(result(*x)) is tuple
    assert_close_to_float(result(*x), model(*x))
    file = assert_exports(result, target, images(), images())
    assert names(file) == (["image", "depth"], ["output_0", "output_1"])


@each_target
def test_keyword_inputs_and_a_dict_of_outputs(target):
    model = KeywordInput(lambda a, b: {"scores": a, "boxes": b}).eval()
    given, fresh = ({"depth": images(count), "image": images(count)} for count in (32, 8))  # not in forward's order
    result = core.quantize(model, target, given)
    core.calibrate(result, [given], progress=False)
    assert_close_to_float(result(**given), model(**given))
    artifact, expected = core.export(result, target), result(**fresh)
    assert names(artifact.model) == (["image", "depth"], ["scores", "boxes"])
    found = outputs_of(artifact.model, target, fresh["image"], fresh["depth"])
    assert_same(found, [expected["scores"], expected["boxes"]], exact=target in INTEGER_ONLY)
    torch.testing.assert_close(artifact.run(**fresh), {"scores": found[0], "boxes": found[1]}, rtol=0, atol=0)


# Each operation, the targets that refuse it, and the name that they give it.
OPERATIONS = {
    "indexing_and_slicing": (
        lambda y: (y[:, 1], y[:, 1:, ::2], y[..., -1]),
        INTEGER_ONLY,
        "getitem",
        "getitem|a part of",
    ),
    "mean_of_each_channel": (lambda y: y.mean((2, 3)), (), "", ""),
    "mean_across_channels": (lambda y: y.mean(1), INTEGER_ONLY, "mean", "within a channel|both sides"),
}


@each_target
@pytest.mark.parametrize("case", OPERATIONS)
def test_tensor_methods_on_a_quantized_activation(case, target):
    operation, refusing, layer, cause = OPERATIONS[case]
    model = network(
        lambda m, x: (m.head(y := m.act(m.conv(x))), operation(y)), conv=conv(), act=nn.ReLU(), head=conv(4, 3, 1)
    )
    result = assert_refused(model, target, layer, cause) if target in refusing else assert_right(model, target)[0]
    y = result.act(torch.randn(2, 4, 4, 4))
    assert isinstance(y, core.QuantTensor)
    found = tree_map(lambda x: getattr(x, "value", x), operation(y), is_leaf=lambda x: isinstance(x, core.QuantTensor))
    torch.testing.assert_close(found, operation(y.value), rtol=0, atol=0)
