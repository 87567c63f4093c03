"""Files written node by node, with results worked out from the DPU's rules."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import core
from core_plugin_pyxir import DPUAvgPool2d, DPULeakyReLU, simulate

ONE = {"kernel_shape": [1, 1], "strides": [1, 1], "dilations": [1, 1], "group": 1}


def node(op, inputs, output, at, **attributes):
    """`at` holds the positions of the inputs, the output, the weights and the biases."""
    kinds = [f"vai_quant_{kind}" for kind in ("in", "out", "weights", "biases")][: len(at)]
    pairs = {kind: [n for p in np.ravel(each) for n in (8, int(p))] for kind, each in zip(kinds, at, strict=True)}
    return helper.make_node(op, inputs.split(), [output], domain="pyxir", vai_quant=kinds, **pairs, **attributes)


def run(nodes, inputs, **constants):
    inputs = {name: np.float32(x) for name, x in inputs.items()}
    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()]
    stored = [numpy_helper.from_array(np.float32(x), name) for name, x in constants.items()]
    file = helper.make_model(helper.make_graph(nodes, "test", declared, [], stored))
    return simulate(file, *inputs.values())["y"].ravel().tolist()


def pixels(*values):
    return np.reshape(values, (-1, 1, 1, 1))


def test_ties_go_up_and_results_saturate():
    conv = node("Conv", "x w", "y", [0, 0, 1], **ONE)
    assert run([conv], {"x": pixels(-3, -1, 1, 3)}, w=pixels(0.5)) == [-1, 0, 1, 2]
    assert run([conv], {"x": pixels(-0.5, 0.5, -100, 100)}, w=pixels(2)) == [0, 2, -128, 127]


@given(st.integers(-128, 127), st.integers(-128, 127), st.integers(-128, 127), st.integers(0, 16), st.integers(0, 16))
def test_a_convolution_rounds_once_after_the_leaky_relu(x, weight, bias, shift_bias, shift_cut):
    out, at_bias = 9 - shift_cut, 9 - shift_bias
    nodes = [
        node("Conv", "x w b", "s", [3, out, 6, at_bias], **ONE),
        node("LeakyRelu", "s", "y", [out, out], alpha=0.1),
    ]
    total = x * weight + bias * 2**shift_bias
    code = (total * (26 if total < 0 else 256) * 2 + 256 * 2**shift_cut) // (512 * 2**shift_cut)
    found = run(nodes, {"x": pixels(x / 8)}, w=pixels(weight / 64), b=[bias * 2.0**-at_bias])
    assert found == [min(max(code, -128), 127) * 2.0**-out]


def test_the_leaky_layer_is_exact_where_float32_is_not():
    sums = -torch.arange(1 << 22, 1 << 23)
    layer = DPULeakyReLU(core.quant.Int(8, signed=True, rounding="half_up", scale=core.quant.Fixed(2.0**13)))
    expected = (sums * 26 + (1 << 20)) >> 21
    assert torch.equal(layer(sums.float()) / 2**13, expected.float())
    rounded_to_nearest = layer.act_quant(torch.nn.functional.leaky_relu(sums.float(), 26 / 256)).codes()
    assert not torch.equal(rounded_to_nearest, expected)


def test_a_sum_keeps_two_more_bits_than_its_coarser_input():
    assert run([node("Add", "a b", "y", [(0, 2), 2])], {"a": pixels(1), "b": pixels(-0.75)}) == [0.25]
    assert run([node("Add", "a b", "y", [(0, 3), 3])], {"a": pixels(1), "b": pixels(0.375)}) == [1.25]


@pytest.mark.parametrize(
    ("height", "width", "factor"),
    [
        *[(2, 2, 1 / 4), (3, 3, 7 / 64), (4, 4, 1 / 16), (5, 5, 10 / 256), (6, 6, 7 / 256), (7, 7, 21 / 1024)],
        *[(8, 8, 1 / 64), (14, 14, 21 / 4096), (1, 3, 85 / 256), (9, 9, 101 / 8192)],
    ],
)
def test_the_multipliers_of_the_average_pools(height, width, factor):
    x = np.zeros((1, 1, height, width))
    x[0, 0, 0, 0] = 1
    at = int(np.log2(127 / factor))
    assert run([node("GlobalAveragePool", "x", "y", [0, at])], {"x": x}) == [factor]
    assert DPUAvgPool2d((height, width))(torch.tensor(x)).item() == factor


@given(st.integers(1, 15), st.integers(1, 15))
def test_layer_and_simulator_agree_on_every_window(height, width):
    x = torch.randint(-128, 128, (50, 1, 1, 1)) + torch.randint(-9, 10, (50, 1, height, width))
    x = x.clamp(-128, 127).float()
    pool = DPUAvgPool2d((height, width), output_quant=core.quant.Int(8, rounding="half_up", scale=core.quant.Fixed(1)))
    assert run([node("GlobalAveragePool", "x", "y", [0, 0])], {"x": x.numpy()}) == pool(x).flatten().tolist()


@pytest.mark.parametrize(
    ("nodes", "weight", "cause"),
    [
        ([node("Conv", "x w", "y", [0, 1, 0], **ONE)], 1, "shift_cut = -1"),
        ([node("Conv", "x w", "y", [9, 0, 8], **ONE)], 0, "shift_cut = 17"),
        ([node("Conv", "x w w", "y", [0, 0, 0, 1], **ONE)], 1, "shift_bias = -1"),
        ([node("Conv", "x w", "y", [0, 0, 0], **ONE)], 0.5, "no 8-bit code"),
        ([node("Conv", "x w", "y", [0, 0, 0], **ONE)], 128, "no 8-bit code"),
        ([node("Relu", "x", "r", [1, 1]), node("Relu", "r", "y", [2, 2])], 0, "reads position 2 from a tensor at 1"),
        ([node("Concat", "x x", "y", [(1, 2), 1], axis=1)], 0, "cannot change a position"),
        ([node("LeakyRelu", "x", "y", [0, 0], alpha=0.1)], 0, "alone reads a convolution"),
        ([node("Tanh", "x", "y", [0, 0])], 0, "no operator of the DPU"),
    ],
)
def test_it_refuses_what_the_dpu_cannot_do(nodes, weight, cause):
    with pytest.raises(core.UnsupportedError, match=f"^y: .*{cause}"):
        run(nodes, {"x": pixels(1)}, w=pixels(weight))


def test_bad_files_and_inputs(tmp_path):
    (tmp_path / "junk.onnx").write_bytes(b"junk")
    for name in ("junk.onnx", "missing.onnx"):
        with pytest.raises(core.ConfigError, match="cannot be read"):
            simulate(tmp_path / name)
    with pytest.raises(core.ConfigError, match="NaN"):
        run([node("Relu", "x", "y", [0, 0])], {"x": pixels(np.nan)})
