"""Each operator that `import_model` takes, against qonnx's executor and at another batch size than the file's."""

import numpy as np
import pytest
import torch
from models import round_trip
from qonnx_files import Graph, executed, sixteenths
from torch.testing import assert_close

from core_plugin_qonnx import import_model

SHAPE = (1, 4, 6, 6)
BY_CHANNEL = np.array([0.25, 0.5, 0.125, 1.0]).reshape(4, 1, 1)
MODES = ["ROUND", "half_even", "FLOOR", "CEIL", "DOWN", "UP", "HALF_UP", "HALF_DOWN"]


def activation_formats(g):
    yield from (g.quant("x", zero_point=zero, mode=mode) for mode in MODES for zero in (0.0, 3.0))
    yield from (g.quant("x", zero_point=zero) for zero in (0.5, 40.0, BY_CHANNEL * 8))
    yield from (g.quant("x", scale) for scale in (0.3, -0.25, BY_CHANNEL, np.arange(1.0, 7.0) / 8))
    yield from (g.quant("x", bits=1.0, signed=signed) for signed in (0, 1))
    yield from (g.quant("x", bits=2.0, signed=signed, narrow=1) for signed in (0, 1))
    yield from (g.BipolarQuant("x", scale) for scale in (0.3, -1.0, BY_CHANNEL))
    yield g.IntQuant("x", 0.25, 0.0, 4.0, signed=1, narrow=0, rounding_mode="ROUND")
    yield g.FloatQuant("x", 0.25, 2.0, 1.0, 1.0, 6.0, has_inf=0, has_nan=0, has_subnormal=1, saturation=1)


def weight_formats(g):
    rows, x = BY_CHANNEL[..., None] / 4, g.quant("x")
    weights = [g.weight(4, 4, 1, 1, mode=mode, zero_point=zero) for mode in MODES for zero in (0.0, 1.0)]
    weights += [g.weight(4, 4, 1, 1, scale=scale) for scale in (rows, rows.reshape(1, 4, 1, 1), -0.125)]
    weights += [g.weight(4, 4, 1, 1, scale=rows, zero_point=zero) for zero in (rows * 32, 0.5)]
    weights += [g.BipolarQuant(sixteenths(4, 4, 1, 1), rows), g.Mul(g.weight(4, 4, 1, 1), rows)]
    yield from (g.Conv(x, weight) for weight in [*weights, g.quant(g.weight(4, 4, 1, 1), bits=2.0)])
    yield from (g.Conv(x, g.weight(4, 4, 1, 1), g.weight(4, scale=scale, bits=8.0)) for scale in (2**-5, 0.01))


def truncation(g):
    pooled = g.AveragePool(g.quant(g.Relu("x"), 0.125, signed=0), kernel_shape=[2, 2], strides=[2, 2])
    for mode in ("FLOOR", "ROUND", "CEIL"):
        yield g.Trunc(g.Mul(pooled, 4.0), 0.125, 0.0, 6.0, 4.0, rounding_mode=mode)
        yield g.Trunc("x", 0.125, 2.0, 8.0, 6.0, rounding_mode=mode)


def clamped_truncation(g):
    pooled = g.AveragePool(g.quant(g.Relu("x"), 0.125, signed=0), kernel_shape=[2, 2], strides=[2, 2])
    for mode in ("FLOOR", "ROUND"):
        yield from (g.Trunc(pooled, 2**-5, 0.0, 6.0, 0.125, bits, signed=0, rounding_mode=mode) for bits in (4.0, 2.0))
        yield g.Trunc("x", 0.125, 2.0, 8.0, 0.6, 3.0, signed=1, narrow=1, rounding_mode=mode)


def products(g):
    yield g.Conv("x", g.weight(2, 2, 3, 2), sixteenths(2), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2])
    yield from (g.Conv("x", g.weight(2, 4, 3, 3), auto_pad=f"SAME_{end}", strides=[2, 2]) for end in ("UPPER", "LOWER"))
    yield g.Conv(g.Pad("x", [0, 0, 1, 2, 0, 0, 1, 2]), g.weight(2, 4, 3, 3))
    yield g.Conv(g.Reshape("x", [1, 4, 36]), g.weight(2, 4, 3))
    yield g.Conv(g.Reshape("x", [1, 4, 2, 3, 6]), g.weight(2, 4, 2, 2, 2))
    kernel = g.weight(4, 3, 3, 3, scale=np.array([0.125, 0.25, 0.5]).reshape(1, 3, 1, 1))
    yield g.ConvTranspose("x", kernel, sixteenths(3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    yield g.ConvTranspose("x", g.weight(4, 1, 3, 3), group=2, pads=[0, 1, 2, 0])
    flat = g.Flatten("x")
    yield g.Gemm(flat, g.weight(3, 144), sixteenths(3), transB=1, alpha=0.5, beta=2.0)
    yield g.Gemm(flat, g.weight(144, 3), sixteenths(1), beta=-1.0)
    yield from (g.MatMul("x", g.weight(6, 2)), g.MatMul(g.weight(2, 6), "x"), g.MatMul("x", g.Relu("x")))
    yield g.Add(g.Mul("x", g.weight(4, 1, 1)), g.weight(4, 1, 1))


def pools(g):
    windows = [{}, {"pads": [1] * 4}, {"pads": [0, 0, 1, 2]}, {"ceil_mode": 1}, {"auto_pad": "SAME_LOWER"}]
    for window in ({"kernel_shape": [3, 3], "strides": [2, 2], **each} for each in windows):
        yield g.MaxPool("x", **window)
        yield from (g.AveragePool("x", count_include_pad=counts, **window) for counts in (0, 1))
    yield from (pool(g.Reshape("x", [1, 4, 36]), kernel_shape=[2]) for pool in (g.MaxPool, g.AveragePool))
    yield from (g.GlobalAveragePool("x"), g.GlobalMaxPool("x"), g.ReduceSum("x", [1]))
    yield from (each("x", axes=[2, 3], keepdims=0) for each in (g.ReduceMean, g.ReduceMax, g.ReduceMin))


def functions(g):
    names = "Relu Sigmoid Tanh LeakyRelu Elu Celu Selu HardSigmoid Softplus Softsign Abs Erf Exp Neg Identity Dropout"
    yield from (getattr(g, name)("x") for name in [*names.split(), "Softmax", "LogSoftmax"])
    yield from (each(g.Exp("x")) for each in (g.Log, g.Sqrt, g.Reciprocal))
    yield from (each("x", BY_CHANNEL) for each in (g.Add, g.Sub, g.Mul, g.Div, g.Max, g.Min, g.PRelu))
    yield from (g.Sub(1.0, "x"), g.Pow("x", 2.0), g.Max("x", 0.5), g.Sum("x", "x", "x"), g.Mul("x", g.Sigmoid("x")))
    yield from (g.Clip("x", -0.5, 1.0), g.Clip("x", "", 1.0), g.Cast("x", to=1), g.PRelu("x", sixteenths(6)))
    yield g.BatchNormalization("x", *sixteenths(3, 4), BY_CHANNEL.ravel(), epsilon=0.01)
    yield g.InstanceNormalization("x", *sixteenths(2, 4))


def newer_functions(g):
    yield from (g.Gelu("x"), g.Gelu("x", approximate="tanh"), g.HardSwish("x"), g.Mish("x"))
    yield from (g.LayerNormalization("x", *sixteenths(2, 6)), g.ReduceMean("x", [-1]))


def older_forms(g):
    yield from (g.Softmax("x"), g.Clip("x", min=0.0, max=1.0), g.Pad("x", pads=[0, 0, 1, 0, 0, 0, 0, 1], value=2.0))
    yield from (g.Slice("x", starts=[1], ends=[3], axes=[2]), g.Upsample("x", [1.0, 1.0, 2.0, 2.0]))


def shapes(g):
    yield from (g.Transpose("x", perm=[0, 3, 1, 2]), g.Reshape("x", [0, -1, 3]), g.Squeeze(g.Unsqueeze("x", [2]), [2]))
    yield from (g.Concat("x", sixteenths(1, 1, 6, 6), axis=1), *g.Split("x", [1, 3], axis=1, outputs=2))
    yield from (g.Slice("x", [1, -1], [5, -7], [2, 3], [2, -1]), g.Gather("x", 1, axis=1), g.Gather("x", [-1], axis=2))
    yield from (g.Tile("x", [1, 1, 2, 1]), g.Expand(g.GlobalMaxPool("x"), [1, 4, 2, 2]))
    yield from (g.Pad("x", [0, 0, 1, 2, 0, 0, 2, 0], mode=mode) for mode in ("constant", "reflect", "edge"))
    yield from (g.DepthToSpace(g.Tile("x", [1, 2, 1, 1]), blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield g.SpaceToDepth("x", blocksize=2)
    yield from (g.Resize("x", "", [1.0, 1.0, 2.0, 3.0], mode=mode) for mode in ("nearest", "linear", "cubic"))
    yield g.Resize("x", "", "", [1, 4, 9, 9], mode="linear", coordinate_transformation_mode="align_corners")


def channels_last(g):
    x = g.Transpose("x", perm=[0, 2, 3, 1])
    yield from (each(x, BY_CHANNEL.ravel()) for each in (g.quant, g.Add, g.PRelu))
    yield from (g.Concat(x, g.Relu(x), axis=-1), g.Pad(x, [0, 1, 2, 0, 0, 0, 1, 0]), g.ReduceMean(x, axes=[1, 2]))
    yield g.Resize(x, "", [1.0, 2.0, 2.0, 1.0])


FAMILIES = [activation_formats, weight_formats, truncation, products, pools, functions, shapes, channels_last]
VERSIONS = {clamped_truncation: {"version": 2}, newer_functions: {"opset": 20}, older_forms: {"opset": 9}}


@pytest.mark.parametrize("family", [*FAMILIES, *VERSIONS])
def test_operators(family, tmp_path):
    g, x = Graph(SHAPE, **VERSIONS.get(family, {})), sixteenths(2, *SHAPE[1:]).requires_grad_()
    names = list(family(g))
    path = g.save(tmp_path / "a.onnx", *names)
    model = round_trip(import_model(path))
    assert not model.runs_in_parts
    found, expected = (dict(zip(names, each, strict=True)) for each in (model(x), executed(path, x.detach())))
    assert_close(found, expected)
    sum(y.sum() for y in model.train()(x)).backward()
    assert all(each.grad.isfinite().all() for each in (x, *model.parameters()))


def test_two_inputs_and_a_label(tmp_path):
    g, inputs = Graph((2, 5), (2, 5)), torch.randn(2, 3, 5)
    model = import_model(g.save(tmp_path / "a.onnx", g.ArgMax(g.Sub("x", "y"), axis=1, keepdims=0)))
    assert torch.equal(model(*inputs), (inputs[0] - inputs[1]).argmax(1))


def test_open_sizes_stay_open(tmp_path):
    g, weight, x = Graph(("batch", 3, "height", "width")), sixteenths(2, 3, 3, 3), sixteenths(5, 3, 7, 9)
    model = import_model(g.save(tmp_path / "a.onnx", g.Flatten(g.GlobalAveragePool(g.Conv("x", weight)))))
    assert_close(model(x), torch.conv2d(x, weight).mean((2, 3)))


def test_operators_across_a_fixed_batch_run_on_one_such_batch_at_a_time(tmp_path):
    g, x = Graph((2, 5)), torch.randn(6, 5)
    path = g.save(tmp_path / "a.onnx", g.Softmax("x", axis=0))
    assert_close(import_model(path)(x), executed(path, x)[0])


def test_a_shape_that_is_computed_from_the_batch(tmp_path):
    g, x = Graph(("batch", 2, 3)), torch.randn(5, 2, 3)
    flat = g.Reshape("x", g.Concat(g.Gather(g.Shape("x"), [0]), [-1], axis=0))
    assert torch.equal(import_model(g.save(tmp_path / "a.onnx", flat))(x), x.flatten(1))


@pytest.mark.parametrize("domain", ["qonnx", "onnx.brevitas", "finn.custom_op.general"])
def test_older_domains_and_integer_operands(domain, tmp_path):
    g, x = Graph((1, 8)), sixteenths(3, 8)
    path = g.save(tmp_path / "a.onnx", g.Quant("x", 0.25, 0, 3, signed=1, narrow=0, domain=domain))
    assert torch.equal(import_model(path)(x), (x * 4).round().clamp(-4, 3) / 4)
