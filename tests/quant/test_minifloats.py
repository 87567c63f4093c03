"""Minifloats, MX and NVFP4 against ml_dtypes, gfloat and ONNX's own test cases."""

import importlib
import warnings

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as onnx_cases

import core
from core.nn import QuantIdentity, QuantLinear
from core.quant import MX, NVFP4, Fixed, Float, Int

TYPES = {name: getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}
TYPES |= {"e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn, "e2m1": ml_dtypes.float4_e2m1fn}
MX_FORMATS = {"e4m3fn": "mxfp8_e4m3", "e5m2": "mxfp8_e5m2", "e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2"}
MX_FORMATS |= {"e2m1": "mxfp4_e2m1", "int8": "mxint8"}
HALVES = torch.arange(2**16).to(torch.int16).view(torch.float16)
HALVES = HALVES[~HALVES.isnan()].float()


@pytest.fixture(params=["native", "portable"])
def _each_path(request, monkeypatch):
    monkeypatch.setenv("CORE_JIT", "1" if request.param == "native" else "0")


each_path = pytest.mark.usefixtures("_each_path")


def rounded(spec, x):
    return QuantIdentity(spec, return_quant_tensor=True).eval()(x)


def cast(x, name):
    largest = float(ml_dtypes.finfo(TYPES[name]).max)
    return np.clip(x, -largest, largest).astype(TYPES[name])


@each_path
@pytest.mark.parametrize("name", TYPES)
def test_every_float16_is_rounded_as_ml_dtypes_does(name):
    y, wanted = rounded(Float(name, scale=Fixed(1.0)), HALVES), cast(HALVES.numpy(), name)
    np.testing.assert_array_equal(y.value, wanted.astype(np.float32))
    np.testing.assert_array_equal(y.codes().numpy().astype(np.uint8).view(TYPES[name]) == wanted, True)
    assert (y.grid.name, y.is_valid) == (name, True)
    assert rounded(Float(name, scale=Fixed(1.0)), torch.tensor([torch.nan])).value.isnan()


@pytest.mark.parametrize(("exponent", "mantissa", "bias"), [(4, 3, None), (3, 4, 5), (1, 2, 0), (5, 1, 20), (2, 9, -1)])
@pytest.mark.parametrize("mode", ["half_even", "floor", "to_zero"])
def test_a_format_of_ones_own_has_the_values_of_its_bit_patterns(exponent, mantissa, bias, mode, monkeypatch):
    monkeypatch.setenv("CORE_JIT", "0")
    spec = Float(exponent_bits=exponent, mantissa_bits=mantissa, bias=bias, scale=Fixed(1.0), rounding=mode)
    field, fraction = np.divmod(np.arange(2 ** (exponent + mantissa)), 2**mantissa)
    power = np.maximum(field, 1) - (2 ** (exponent - 1) - 1 if bias is None else bias)
    sizes = ((field > 0) + fraction / 2**mantissa) * 2.0**power
    levels, x = np.unique([-sizes, sizes]), np.clip(HALVES.double().numpy(), -sizes[-1], sizes[-1])
    below, above = levels[np.searchsorted(levels, x, "right") - 1], levels[np.searchsorted(levels, x)]
    is_even = np.searchsorted(sizes, np.abs(below)) % 2 == 0
    nearest = np.where((x - below < above - x) | ((x - below == above - x) & is_even), below, above)
    wanted = {"half_even": nearest, "floor": below, "to_zero": np.where(x > 0, below, above)}[mode]
    np.testing.assert_array_equal(rounded(spec, HALVES).value, wanted)


@each_path
@pytest.mark.parametrize("element", MX_FORMATS)
def test_mx_equals_gfloat(element):
    x = torch.randn(24, 40) * torch.logspace(-42, 36, 24, dtype=torch.float64)[:, None].float()
    x[5], x[6, :32], x[7] = 0.0, 2.0 ** torch.arange(-16, 16), torch.arange(-20, 20) / 4
    info, padded = getattr(gfloat.formats, f"format_info_{MX_FORMATS[element]}"), np.pad(x.double(), ((0, 0), (0, 24)))
    wanted = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in padded.reshape(-1, 32)]
    layer = QuantLinear(40, 24, weight_quant=MX(element))
    layer.weight.data = x
    for y in (rounded(MX(element), x), layer.quant_weight()):
        np.testing.assert_array_equal(y.value.detach(), np.reshape(wanted, (24, 64))[:, :40])
        assert y.grid.power_of_two


@pytest.mark.parametrize(
    ("rule", "scales"),
    [("floor", [1, 1, 1, 1]), ("ceil", [1, 2, 2, 2]), ("rceil", [1, 1, 2, 2]), ("even", [1, 1, 1, 2])],
)
def test_the_rules_of_mx(rule, scales):
    y = rounded(MX("e2m1", rule=rule), torch.tensor([4.0, 6.0, -6.5, 7.0])[:, None].expand(4, 32))
    assert y.grid.compact(y.scale).flatten().tolist() == scales


@each_path
def test_nvfp4_follows_its_definition():
    x = torch.randn(6, 48) * torch.logspace(-2, 1, 6)[:, None]
    blocks = x.numpy().reshape(-1, 16)
    whole = np.abs(blocks).max() / np.float32(448 * 6)
    scales = cast(np.abs(blocks).max(1, keepdims=True) / 6 / whole, "e4m3fn").astype(np.float32) * whole
    wanted = cast(blocks / scales, "e2m1").astype(np.float32) * scales
    np.testing.assert_array_equal(rounded(NVFP4(), x).value, wanted.reshape(6, 48))
    assert not rounded(NVFP4(), torch.zeros(2, 16)).value.any()


def node_cases():
    """Those of QuantizeLinear and DequantizeLinear with blocks or minifloats."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("quantizelinear", "dequantizelinear"):
            importlib.import_module(f"{onnx_cases.__name__}.{name}")
    words = ("blocked", "e4m3", "e5m2", "float4e2m1")
    found = [case for case in onnx_cases._NodeTestCases if any(word in case.name for word in words)]
    return [case for case in found if "quantizelinear" in case.name and "expanded" not in case.name]


def test_onnx_has_such_cases():
    assert len(node_cases()) >= 10


@each_path
@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_tests_pass_on_our_arithmetic(case):
    (node,), (inputs, (wanted,)) = case.model.graph.node, case.data_sets[0]
    x, scale, *zero, wanted = (
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each)
        for each in (*inputs, wanted)
    )
    options = {each.name: each.i for each in node.attribute}
    codes, values = (wanted, x) if node.op_type == "QuantizeLinear" else (x, wanted)
    name = next((name for name, kind in TYPES.items() if codes.dtype == kind), None)
    if name is not None:
        spec = Float(name, scale=Fixed(scale.ravel().tolist()), per_channel=scale.size > 1)
    else:
        assert options["axis"] == 1
        shape = {"signed": codes.dtype.kind == "i", "narrow": False, "group_size": options["block_size"]}
        spec = Int(codes.dtype.itemsize * 8, scale=Fixed(scale.ravel().tolist()), **shape)
    layer = core.nn.QuantConv2d(1, 1, 1, weight_quant=None)
    layer.weight = torch.nn.Parameter(
        torch.tensor(values.astype(np.float32)).reshape(len(values), -1, *values.shape[2:])
    )
    layer.weight_quant = spec
    grid = layer.quant_weight().grid
    if name is None and zero:
        grid.zero_point = torch.tensor(zero[0].astype(np.float32)).repeat_interleave(options["block_size"], 1)
    found = grid.encode(layer.weight).numpy().reshape(codes.shape)
    found = found if name is None else found.astype(np.uint8).view(TYPES[name])
    np.testing.assert_array_equal(found.astype(np.float32), codes.astype(np.float32))
    if node.op_type == "DequantizeLinear":
        np.testing.assert_array_equal((grid.steps(layer.weight) * grid.scale).reshape(values.shape), values)


@each_path
def test_the_gradients_are_those_of_a_learned_step():
    x = torch.randn(500, requires_grad=True)
    layer = QuantIdentity(Float("e2m1", scale=core.quant.Learned(0.25)))
    weights = torch.randn(500)
    layer(x).backward(weights)
    steps = torch.from_numpy(cast(x.detach().numpy() * 4, "e2m1").astype(np.float32))
    is_inside = x.detach().abs() * 4 < 7
    assert torch.equal(x.grad, weights * is_inside)
    slope = (weights * (steps - x.detach() * 4 * is_inside)).sum() * 0.25 * np.log(4)
    torch.testing.assert_close(layer.act_quant.growth.grad[0], slope, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Float("e4m3"), "one of 'e4m3fn'"),
        (lambda: Float(), "`exponent_bits=`"),
        (lambda: Float("e5m2", bias=3), "either the name or those"),
        (lambda: Float(exponent_bits=8, mantissa_bits=7), "from 1 to 7"),
        (lambda: Float(exponent_bits=4), "`mantissa_bits` cannot be None"),
        (lambda: Float(exponent_bits=4, mantissa_bits=3, bias=200), "`bias` cannot be 200"),
        (lambda: Float("e5m2", symmetric=False), "no option `symmetric`"),
        (lambda: MX("int4"), "`element` cannot be 'int4'"),
        (lambda: MX("e2m1", rule="round"), "floor, ceil, even, rceil"),
        (lambda: NVFP4(rounding="up"), "stochastic"),
    ],
)
def test_bad_options_raise(build, message):
    with pytest.raises(core.ConfigError, match=message):
        build()
